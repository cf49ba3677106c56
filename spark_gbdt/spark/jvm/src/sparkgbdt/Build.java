package sparkgbdt;

/** Tells Python which build of this jar the JVM has loaded. */
public final class Build {
    private Build() {}

    /** Returns the digest of the sources, which the jar's manifest holds. */
    public static String digest() {
        return Build.class.getPackage().getImplementationVersion();
    }
}
