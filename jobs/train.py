"""Train a model and save it: spark-submit jobs/train.py conf/flights.toml"""

from spark_gbdt.spark.job_commands import train_command

if __name__ == "__main__":
    train_command()
