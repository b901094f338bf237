import java.time.Duration;
import java.time.Instant;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.function.Function;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Tries features that a broker may lack, and prints how each attempt ends. It takes a bootstrap list and a topic. */
public final class Probe {
    private static final Duration PATIENCE = Duration.ofMinutes(1);

    private Probe() {}

    public static void main(String[] args) {
        var topics = List.of(args[1]);
        var text = new StringDeserializer();
        var admin = Admin.create(settings(args));
        attempt("consumer-protocol", () -> {
            var settings = settings(args, "group.id", "new", "group.protocol", "consumer");
            var consumer = new KafkaConsumer<>(settings, text, text);
            consumer.subscribe(topics);
            return keepPolling(consumer::poll);
        });
        attempt("share-group", () -> {
            var consumer = new KafkaShareConsumer<>(settings(args, "group.id", "shared"), text, text);
            consumer.subscribe(topics);
            return keepPolling(consumer::poll);
        });
        attempt("describe-share-groups", () -> admin.describeShareGroups(List.of("shared")).all().get());
        attempt("describe-streams-groups", () -> admin.describeStreamsGroups(List.of("streams")).all().get());
        attempt("create-token", () -> admin.createDelegationToken().delegationToken().get());
        System.exit(0);
    }

    /** A poll that is waiting for records does not notice a refusal, so one long poll would take all its time. */
    private static int keepPolling(Function<Duration, ConsumerRecords<String, String>> poll) {
        var deadline = Instant.now().plus(PATIENCE);
        int count = 0;
        while (Instant.now().isBefore(deadline)) {
            count += poll.apply(Duration.ofMillis(100)).count();
        }
        return count;
    }

    private static Map<String, Object> settings(String[] args, String... namesAndValues) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", args[0]));
        for (int at = 0; at < namesAndValues.length; at += 2) {
            settings.put(namesAndValues[at], namesAndValues[at + 1]);
        }
        return settings;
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
