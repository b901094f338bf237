import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Times share consumers that have their default settings, and so accept the records of one poll with the next. Its
 * argument is a bootstrap list. It reads one order a line, so that one warm JVM serves all turns.
 *
 * <pre>
 * join GROUP TOPIC MEMBERS    They begin to join, and go on in the background. Prints an empty line.
 * take RECORDS                They take and accept at least so many, and leave. Prints how many, and the seconds.
 * </pre>
 */
public final class Takes {
    private static final Duration BRIEFLY = Duration.ofMillis(10);
    private static final Duration PATIENCE = Duration.ofMinutes(5);

    private final String bootstrap;
    private final List<KafkaShareConsumer<byte[], byte[]>> members = new ArrayList<>();
    private final AtomicLong taken = new AtomicLong();

    private Takes(String bootstrap) {
        this.bootstrap = bootstrap;
    }

    public static void main(String[] args) {
        int status = 1;
        try {
            new Takes(args[0]).obey();
            status = 0;
        } catch (IOException | ExecutionException | InterruptedException | RuntimeException error) {
            error.printStackTrace();
        }
        // The threads of a turn that has failed would keep the JVM running.
        System.exit(status);
    }

    private void obey() throws IOException, ExecutionException, InterruptedException {
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String order = orders.readLine(); order != null; order = orders.readLine()) {
            var words = order.split(" ");
            if (words[0].equals("join")) {
                join(words[1], words[2], Integer.parseInt(words[3]));
                System.out.println();
            } else {
                System.out.println(take(Long.parseLong(words[1])));
            }
        }
    }

    private void join(String group, String topic, int count) {
        var settings = Map.<String, Object>of("bootstrap.servers", bootstrap, "group.id", group);
        while (members.size() < count) {
            var member = new KafkaShareConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
            member.subscribe(Set.of(topic));
            // A consumer joins only once it is polled.
            member.poll(Duration.ZERO);
            members.add(member);
        }
    }

    private String take(long wanted) throws ExecutionException, InterruptedException {
        var threads = Executors.newFixedThreadPool(members.size());
        taken.set(0);
        long began = System.nanoTime();
        var loops = members.stream().<Callable<Void>>map(member -> () -> work(member, wanted, began));
        for (var loop : threads.invokeAll(loops.toList())) {
            loop.get();
        }
        double seconds = (System.nanoTime() - began) / 1e9;
        threads.shutdown();
        members.forEach(KafkaShareConsumer::close);
        members.clear();
        return taken + " " + seconds;
    }

    private Void work(KafkaShareConsumer<byte[], byte[]> member, long wanted, long began) {
        while (taken.get() < wanted) {
            if (System.nanoTime() - began > PATIENCE.toNanos()) {
                throw new IllegalStateException("only " + taken + " records have come");
            }
            taken.addAndGet(member.poll(BRIEFLY).count());
        }
        if (member.commitSync().values().stream().anyMatch(Optional::isPresent)) {
            throw new IllegalStateException("an acknowledgement has failed");
        }
        return null;
    }
}
