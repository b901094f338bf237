import java.time.Duration;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Members of a share group that work until they are killed, or for five minutes. Its arguments are a bootstrap list, a
 * group, a topic and the number of members. A member accepts every record, but releases one whose value ends with `!`
 * at its first delivery.
 *
 * <p>It prints `event KIND NANOSECONDS MEMBER COUNT VALUE`. The kind is `took` once a poll has returned the record,
 * `accepting` or `releasing` before the broker can know of that, and `confirmed` once it has confirmed an acceptance.
 * The clock is the machine's, so the events of several processes can be put in order.
 */
public final class Workers {
    private static final Duration LIFETIME = Duration.ofMinutes(5);
    private static final Duration BRIEFLY = Duration.ofMillis(100);

    private Workers() {}

    public static void main(String[] args) {
        var settings = Map.<String, Object>of(
            "bootstrap.servers", args[0],
            "group.id", args[1],
            "share.acknowledgement.mode", "explicit",
            // With a few records each, no member can take all the work.
            "share.acquire.mode", "record_limit",
            "max.poll.records", 10,
            // An acknowledgement waits for the fetch that is under way.
            "fetch.max.wait.ms", 50);
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            System.exit(1);
        });
        for (int member = 0; member < Integer.parseInt(args[3]); member++) {
            new Thread(() -> work(settings, args[2]), ProcessHandle.current().pid() + "-" + member).start();
        }
    }

    private static void work(Map<String, Object> settings, String topic) {
        try (var consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(Set.of(topic));
            for (long began = System.nanoTime(); System.nanoTime() - began < LIFETIME.toNanos(); ) {
                var records = consumer.poll(BRIEFLY);
                records.forEach(record -> report("took", record));
                for (var record : records) {
                    report(fails(record) ? "releasing" : "accepting", record);
                    consumer.acknowledge(record, fails(record) ? AcknowledgeType.RELEASE : AcknowledgeType.ACCEPT);
                }
                for (var outcome : consumer.commitSync().entrySet()) {
                    for (var record : records.records(outcome.getKey().topicPartition())) {
                        if (outcome.getValue().isEmpty() && !fails(record)) {
                            report("confirmed", record);
                        }
                    }
                }
            }
        }
    }

    private static boolean fails(ConsumerRecord<String, String> record) {
        return record.value().endsWith("!") && record.deliveryCount().orElseThrow() == 1;
    }

    private static void report(String kind, ConsumerRecord<String, String> record) {
        String who = Thread.currentThread().getName();
        short count = record.deliveryCount().orElseThrow();
        System.out.println("event " + kind + " " + System.nanoTime() + " " + who + " " + count + " " + record.value());
    }
}
