import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Map;
import java.util.concurrent.atomic.LongAdder;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * A consumer that feeds a producer, as MirrorMaker has. Its arguments are the bootstrap lists of the source and the target.
 * For each line `TOPIC RECORDS COMPRESSION` it copies a topic, and prints the seconds until all was acknowledged.
 */
public final class Copier {
    private Copier() {}

    public static void main(String[] args) throws IOException {
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = orders.readLine(); line != null; line = orders.readLine()) {
            String[] order = line.split(" ");
            System.out.println(copy(args[0], args[1], order[0], Long.parseLong(order[1]), order[2]));
        }
    }

    private static double copy(String source, String target, String topic, long records, String compression) {
        Map<String, Object> reading = Map.of(
                "bootstrap.servers", source,
                "isolation.level", "read_committed",
                "max.poll.records", 10_000,
                "receive.buffer.bytes", -1);
        Map<String, Object> writing = Map.of(
                "bootstrap.servers", target,
                "compression.type", compression,
                "batch.size", 256 << 10,
                "linger.ms", 20,
                "send.buffer.bytes", -1);
        var acknowledged = new LongAdder();
        long began = System.nanoTime();
        try (var consumer = new KafkaConsumer<>(reading, new ByteArrayDeserializer(), new ByteArrayDeserializer());
                var producer = new KafkaProducer<>(writing, new ByteArraySerializer(), new ByteArraySerializer())) {
            var partitions = consumer.partitionsFor(topic).stream()
                    .map(it -> new TopicPartition(topic, it.partition()))
                    .toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            for (long sent = 0; sent < records; ) {
                for (var it : consumer.poll(Duration.ofSeconds(1))) {
                    var copy = new ProducerRecord<>(topic, it.partition(), it.timestamp(), it.key(), it.value(), it.headers());
                    producer.send(copy, (stored, error) -> acknowledged.add(error == null ? 1 : 0));
                    sent++;
                }
            }
            producer.flush();
            if (acknowledged.sum() != records) {
                throw new IllegalStateException(acknowledged + " of " + records + " records were acknowledged");
            }
            return (System.nanoTime() - began) / 1e9;
        }
    }
}
