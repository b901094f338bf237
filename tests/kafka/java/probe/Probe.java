import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;

/** Tries features that a broker may lack, and prints how each attempt ends. It takes a bootstrap list. */
public final class Probe {
    private Probe() {}

    public static void main(String[] args) {
        var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", args[0]));
        attempt("describe-streams-groups", () -> admin.describeStreamsGroups(List.of("streams")).all().get());
        attempt("create-token", () -> admin.createDelegationToken().delegationToken().get());
        System.exit(0);
    }

    private static void attempt(String name, Callable<Object> action) {
        Object outcome;
        try {
            outcome = action.call();
        } catch (ExecutionException error) {
            outcome = error.getCause().getClass().getSimpleName();
        } catch (Exception error) {
            outcome = error.getClass().getSimpleName();
        }
        System.out.println(name + " " + outcome);
    }
}
