import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.StringJoiner;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Lets the cases call share consumers step by step, on the cluster that its argument names. It reads one order a line,
 * and answers `ok` with the words that were asked for, or `error` with the exception's name. Members are known by their
 * numbers, and records by their values.
 *
 * <pre>
 * join GROUP TOPIC NAME=VALUE...   A new member with these settings, which has subscribed.
 * poll MEMBER                      OFFSET:COUNT:VALUE:PARTITION for each record of one short poll.
 * acknowledge MEMBER VALUE TYPE
 * commit-sync MEMBER               The exception of each partition that has failed.
 * commit-async MEMBER
 * outcomes MEMBER                  OFFSET:OUTCOME for all that its callback has heard: `ok`, or an exception.
 * lock MEMBER                      The milliseconds for which it has been told that a lock lasts.
 * close MEMBER
 * forget                           Closes all members.
 * </pre>
 */
public final class Consumers {
    private static final Duration BRIEFLY = Duration.ofMillis(100);

    private final String bootstrap;
    private final List<Member> members = new ArrayList<>();

    private Consumers(String bootstrap) {
        this.bootstrap = bootstrap;
    }

    public static void main(String[] args) throws IOException {
        var consumers = new Consumers(args[0]);
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String order = orders.readLine(); order != null; order = orders.readLine()) {
            try {
                System.out.println("ok " + consumers.obey(order.split(" ")));
            } catch (KafkaException | IllegalStateException error) {
                error.printStackTrace();
                System.out.println("error " + nameOf(error));
            }
        }
        System.exit(0);
    }

    private Object obey(String[] words) {
        return switch (words[0]) {
            case "join" -> join(words[1], words[2], List.of(words).subList(3, words.length));
            case "forget" -> forget();
            default -> members.get(Integer.parseInt(words[1])).obey(words);
        };
    }

    private int join(String group, String topic, List<String> changes) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", bootstrap, "group.id", group));
        // An acknowledgement waits for the fetch that is under way.
        settings.put("fetch.max.wait.ms", 20);
        settings.put("retry.backoff.ms", 10);
        changes.stream().map(it -> it.split("=", 2)).forEach(it -> settings.put(it[0], it[1]));
        members.add(new Member(settings, topic));
        return members.size() - 1;
    }

    private String forget() {
        members.forEach(member -> member.consumer.close());
        members.clear();
        return "";
    }

    private static String nameOf(Exception error) {
        return error.getClass().getSimpleName();
    }

    private static final class Member {
        private final KafkaShareConsumer<String, String> consumer;
        private final Map<String, ConsumerRecord<String, String>> records = new HashMap<>();
        private final StringJoiner outcomes = new StringJoiner(" ");

        Member(Map<String, Object> settings, String topic) {
            consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
            consumer.setAcknowledgementCommitCallback(this::hear);
            consumer.subscribe(Set.of(topic));
        }

        Object obey(String[] words) {
            return switch (words[0]) {
                case "poll" -> poll();
                case "commit-sync" -> commitSync();
                case "outcomes" -> outcomes;
                case "lock" -> consumer.acquisitionLockTimeoutMs().orElse(-1);
                default -> act(words);
            };
        }

        private String act(String[] words) {
            switch (words[0]) {
                case "acknowledge" -> consumer.acknowledge(records.get(words[2]), AcknowledgeType.valueOf(words[3]));
                case "commit-async" -> consumer.commitAsync();
                case "close" -> consumer.close();
                default -> throw new IllegalArgumentException("there is no order " + words[0]);
            }
            return "";
        }

        private StringJoiner poll() {
            var words = new StringJoiner(" ");
            for (var record : consumer.poll(BRIEFLY)) {
                records.put(record.value(), record);
                short count = record.deliveryCount().orElseThrow();
                words.add(record.offset() + ":" + count + ":" + record.value() + ":" + record.partition());
            }
            return words;
        }

        private String commitSync() {
            var errors = consumer.commitSync().values().stream().flatMap(Optional::stream);
            return String.join(" ", errors.map(Consumers::nameOf).toList());
        }

        private void hear(Map<TopicIdPartition, Set<Long>> offsets, Exception error) {
            String outcome = error == null ? "ok" : nameOf(error);
            offsets.values().stream().flatMap(Set::stream).forEach(offset -> outcomes.add(offset + ":" + outcome));
        }
    }
}
