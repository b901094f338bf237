import org.apache.kafka.connect.cli.ConnectDistributed;
import org.eclipse.jetty.util.component.AbstractLifeCycle;
import org.eclipse.jetty.util.thread.ShutdownThread;

/** A distributed worker without Jetty's shutdown hook, which races with Connect's own and can hang the process. */
public final class Worker {
    private Worker() {}

    public static void main(String[] args) {
        // Jetty adds its hook only for the first thing that is registered.
        ShutdownThread.register(new AbstractLifeCycle() {});
        Runtime.getRuntime().removeShutdownHook(ShutdownThread.getInstance());
        ConnectDistributed.main(args);
    }
}
