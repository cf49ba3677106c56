<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars that scripts/test-integration fetches. Those in the scope `test` are for the clusters, not for Spark. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>sparkgbdt</groupId>
  <artifactId>integration-tests</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <properties>
    <iceberg.version>1.12.0</iceberg.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>io.delta</groupId><artifactId>${delta.artifact}</artifactId><version>${delta.version}</version>
      <exclusions>
        <exclusion><groupId>org.apache.hadoop</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>org.apache.parquet</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>org.scala-lang</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>org.apache.iceberg</groupId><artifactId>${iceberg.artifact}</artifactId><version>${iceberg.version}</version>
    </dependency>
    <!-- Without the bundle of the whole AWS SDK. Each profile names the few modules that S3A uses. -->
    <dependency>
      <groupId>org.apache.hadoop</groupId><artifactId>hadoop-aws</artifactId><version>${hadoop.version}</version>
      <exclusions>
        <exclusion><groupId>software.amazon.awssdk</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>com.amazonaws</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>org.apache.hadoop</groupId><artifactId>hadoop-client-minicluster</artifactId><version>${hadoop.version}</version>
      <scope>test</scope>
      <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>
    </dependency>
    <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.13.2</version><scope>test</scope></dependency>
    <dependency><groupId>org.mockito</groupId><artifactId>mockito-core</artifactId><version>5.14.2</version><scope>test</scope></dependency>
    <dependency><groupId>org.bouncycastle</groupId><artifactId>bcpkix-jdk18on</artifactId><version>1.78.1</version><scope>test</scope></dependency>
    <dependency><groupId>javax.xml.bind</groupId><artifactId>jaxb-api</artifactId><version>2.3.1</version><scope>test</scope></dependency>
  </dependencies>

  <!-- hadoop.version is that of the Hadoop in the release of PySpark that scripts/test-integration installs. -->
  <profiles>
    <profile>
      <id>3.5</id>
      <properties>
        <hadoop.version>3.3.4</hadoop.version>
        <delta.artifact>delta-spark_2.12</delta.artifact>
        <delta.version>3.3.3</delta.version>
        <iceberg.artifact>iceberg-spark-runtime-3.5_2.12</iceberg.artifact>
        <aws.version>1.12.797</aws.version>
      </properties>
      <dependencies>
        <dependency><groupId>com.amazonaws</groupId><artifactId>aws-java-sdk-s3</artifactId><version>${aws.version}</version></dependency>
        <dependency><groupId>com.amazonaws</groupId><artifactId>aws-java-sdk-dynamodb</artifactId><version>${aws.version}</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>4.1</id>
      <properties>
        <hadoop.version>3.4.2</hadoop.version>
        <delta.artifact>delta-spark_4.1_2.13</delta.artifact>
        <delta.version>4.4.1</delta.version>
        <iceberg.artifact>iceberg-spark-runtime-4.1_2.13</iceberg.artifact>
        <aws.version>2.59.7</aws.version>
      </properties>
      <dependencies>
        <dependency><groupId>software.amazon.awssdk</groupId><artifactId>s3-transfer-manager</artifactId><version>${aws.version}</version></dependency>
        <dependency><groupId>software.amazon.awssdk</groupId><artifactId>apache-client</artifactId><version>${aws.version}</version></dependency>
      </dependencies>
    </profile>
  </profiles>

  <build>
    <plugins>
      <plugin><artifactId>maven-dependency-plugin</artifactId><version>3.8.1</version></plugin>
    </plugins>
  </build>
</project>
