"""Score rows with a saved model: spark-submit jobs/score.py conf/flights.toml"""

from spark_gbdt.spark.job_commands import score_command

if __name__ == "__main__":
    score_command()
