"""Gathers workers from ordinary tasks, where Spark cannot start a barrier stage of whole executors or GPUs.

The stage has a task for each slot of the executors that it wants. All tasks report to the driver. One on each executor
or GPU becomes a worker, and the others there wait, which keeps their cores free for its threads.

A resource profile would not do under dynamic allocation. Spark runs its tasks only on executors that it has started
for that profile, while the executors that the application already has may fill the cluster.
"""
