package com.example;

import org.apache.spark.sql.SparkSessionExtensions;
import scala.Function1;
import scala.runtime.BoxedUnit;

/** An extension that the product does not know. */
public class AccessControl implements Function1<SparkSessionExtensions, BoxedUnit> {
  @Override
  public BoxedUnit apply(SparkSessionExtensions extensions) {
    extensions.injectCheckRule(session -> plan -> BoxedUnit.UNIT);
    return BoxedUnit.UNIT;
  }
}
