"""`spark-gbdt doctor`, which checks this machine or a live cluster, and says what to install or change."""

from argparse import Namespace

from spark_gbdt.cli.doctor.machine import check_python, diagnose_machine


def run_doctor(arguments: Namespace) -> None:
    """Print the findings. On a cluster they come one by one, and a fault among them gives the exit status 1."""
    flags = ("cluster", "master", "properties_file", "conf", "set", "path")
    if not any(getattr(arguments, flag) for flag in flags):
        print(diagnose_machine())
        return
    python = check_python()
    print(*python, sep="\n", flush=True)
    faults = sum(finding.is_fault for finding in python)
    if not faults:
        from spark_gbdt.cli.doctor.cluster import check_cluster  # which needs those libraries

        advised = set()
        for finding in check_cluster(arguments):
            if finding.advice not in advised or not finding.is_from_log:  # a fit warns of what was found before
                print(finding, flush=True)
                faults += finding.is_fault
            advised.add(finding.advice)
    if faults:
        raise SystemExit(f"\nFound {faults} fault{'s' * (faults > 1)}. The lines with -> say what to change.")
    print("\nReady to train on this cluster.")
