package sparkgbdt;

import java.lang.reflect.Constructor;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.apache.spark.unsafe.Platform;
import scala.Function1;
import scala.collection.immutable.$colon$colon;
import scala.collection.immutable.Nil$;
import scala.runtime.AbstractFunction1;

/** Makes the calls whose signatures differ between Spark's releases, mostly since Scala 2.13 has another `Seq`. */
public final class Scala {
  private Scala() {}

  /** Calls a method by name. Parameters beyond `arguments` get their default values, as they would in Scala. */
  public static Object call(Object target, String name, Object... arguments) {
    try {
      Method method = findMethod(target, name, arguments.length);
      Object[] all = Arrays.copyOf(arguments, method.getParameterCount());
      for (int index = arguments.length; index < all.length; index++) {
        all[index] = target.getClass().getMethod(name + "$default$" + (index + 1)).invoke(target);
      }
      return method.invoke(target, all);
    } catch (InvocationTargetException error) {
      Platform.throwException(error.getCause());
      throw new AssertionError(error);
    } catch (ReflectiveOperationException | IllegalArgumentException error) {
      throw new NoSuchMethodError(target.getClass().getName() + "." + name + ": " + error);
    }
  }

  /** Calls the constructor that takes this many arguments. */
  public static <T> T create(Class<T> type, Object... arguments) {
    try {
      for (Constructor<?> constructor : type.getConstructors()) {
        if (constructor.getParameterCount() == arguments.length) return type.cast(constructor.newInstance(arguments));
      }
      throw new NoSuchMethodException(arguments.length + " parameters");
    } catch (ReflectiveOperationException | IllegalArgumentException error) {
      throw new NoSuchMethodError(type.getName() + ".<init>: " + error);
    }
  }

  /** Returns the overload with the fewest parameters that takes `count` arguments. */
  private static Method findMethod(Object target, String name, int count) throws NoSuchMethodException {
    return Arrays.stream(target.getClass().getMethods())
        .filter(method -> method.getName().equals(name) && method.getParameterCount() >= count)
        .min((one, other) -> one.getParameterCount() - other.getParameterCount())
        .orElseThrow(() -> new NoSuchMethodException(name));
  }

  /** Returns the items of the `Seq` that a method without parameters gives. */
  public static <T> List<T> listOf(Object target, String name, Class<T> type) {
    return toList(call(target, name), type);
  }

  public static <T> List<T> toList(Object sequence, Class<T> type) {
    List<T> items = new ArrayList<>();
    scala.collection.Iterator<?> iterator = ((scala.collection.Iterable<?>) sequence).iterator();
    while (iterator.hasNext()) items.add(type.cast(iterator.next()));
    return items;
  }

  public static <T, R> Function1<T, R> function(Function<T, R> function) {
    return new AbstractFunction1<T, R>() {
      @Override
      public R apply(T argument) {
        return function.apply(argument);
      }
    };
  }

  /** Returns a Scala list, which is a `Seq` of either kind. */
  @SuppressWarnings("unchecked")
  public static <T> scala.collection.immutable.List<T> toSeq(List<T> items) {
    scala.collection.immutable.List<T> list = (scala.collection.immutable.List<T>) (Object) Nil$.MODULE$;
    for (int index = items.size() - 1; index >= 0; index--) list = new $colon$colon<>(items.get(index), list);
    return list;
  }
}
