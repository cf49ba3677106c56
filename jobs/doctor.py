"""`spark-gbdt doctor --cluster` as a Spark job: spark-submit jobs/doctor.py --path s3a://bucket/models"""

import sys

from spark_gbdt.cli import main

if __name__ == "__main__":
    main(["doctor", "--cluster", *sys.argv[1:]])
