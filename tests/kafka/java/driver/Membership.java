import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.common.TopicPartition;

/** What a member does when the order to join names a protocol. */
final class Membership implements ConsumerRebalanceListener {
    /** The terms are the protocol, and perhaps an instance id. */
    static Map<String, Object> settings(List<String> terms) {
        var settings = new HashMap<String, Object>(Map.of("auto.commit.interval.ms", 100, "fetch.max.wait.ms", 100));
        settings.put("group.protocol", terms.get(0));
        if (terms.get(0).equals("classic")) {
            settings.put("heartbeat.interval.ms", 100);
        }
        if (terms.size() > 1) {
            settings.put("group.instance.id", terms.get(1));
        }
        return settings;
    }

    // Kafka 3 has only these ways to give a listener.
    @SuppressWarnings({"deprecation", "removal"})
    static void subscribe(Consumer<?, ?> consumer, String topic) throws ReflectiveOperationException {
        if (!topic.startsWith("^")) {
            consumer.subscribe(List.of(topic), new Membership());
            return;
        }
        // The driver is compiled for Kafka 3 too, which cannot leave an expression to the broker.
        var pattern = Class.forName("org.apache.kafka.clients.consumer.SubscriptionPattern");
        Consumer.class.getMethod("subscribe", pattern, ConsumerRebalanceListener.class)
            .invoke(consumer, pattern.getConstructor(String.class).newInstance(topic), new Membership());
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        report("assigned", partitions);
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        report("revoked", partitions);
    }

    private static void report(String change, Collection<TopicPartition> partitions) {
        var line = new StringBuilder(change + " " + ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now()));
        partitions.forEach(it -> line.append(" " + it.topic() + ":" + it.partition()));
        Driver.say(line.toString());
    }
}
