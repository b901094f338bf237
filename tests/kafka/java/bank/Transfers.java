import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The bank's job with Kafka's plain Java client. Each poll's transfers are booked in one transaction. */
public final class Transfers {
    private final Instance instance;
    private final KafkaProducer<String, String> producer;
    private final KafkaConsumer<String, String> consumer;

    private Transfers(Instance instance) {
        this.instance = instance;
        var writing = instance.settings();
        writing.put("transactional.id", instance.transactionalId());
        writing.put("transaction.timeout.ms", 10_000);
        producer = new KafkaProducer<>(writing, new StringSerializer(), new StringSerializer());
        var reading = instance.settings();
        reading.put("group.id", instance.job());
        reading.put("isolation.level", "read_committed");
        reading.put("auto.offset.reset", "earliest");
        reading.put("enable.auto.commit", false);
        reading.put("group.protocol", instance.protocol());
        if (instance.protocol().equals("classic")) {
            reading.put("session.timeout.ms", 6000);
            reading.put("heartbeat.interval.ms", 500);
        }
        consumer = new KafkaConsumer<>(reading, new StringDeserializer(), new StringDeserializer());
    }

    public static void main(String[] args) {
        while (true) {
            var clients = new Transfers(Instance.of(args));
            try {
                clients.run();
            } catch (KafkaException | IllegalStateException error) {
                Instance.report(error);
                clients.producer.close(Duration.ZERO);
                clients.consumer.close();
            }
        }
    }

    /** It throws when these clients cannot go on, or cannot know how a transaction has ended. */
    private void run() {
        producer.initTransactions();
        consumer.subscribe(List.of(instance.job() + "-transfers"));
        while (true) {
            var transfers = consumer.poll(Duration.ofMillis(200));
            if (transfers.isEmpty()) {
                continue;
            }
            producer.beginTransaction();
            try {
                book(transfers);
            } catch (TimeoutException outcomeUnknown) {
                throw outcomeUnknown;
            } catch (KafkaException error) {
                Instance.report(error);
                producer.abortTransaction();
                for (var partition : transfers.partitions()) {
                    consumer.seek(partition, transfers.records(partition).get(0).offset());
                }
            }
        }
    }

    private void book(ConsumerRecords<String, String> transfers) {
        var positions = new HashMap<TopicPartition, OffsetAndMetadata>();
        for (var transfer : transfers) {
            for (var entry : Instance.entries(transfer.value())) {
                producer.send(new ProducerRecord<>(instance.job() + "-entries", entry.getKey(), entry.getValue()));
            }
            var partition = new TopicPartition(transfer.topic(), transfer.partition());
            positions.put(partition, new OffsetAndMetadata(transfer.offset() + 1));
        }
        producer.flush();
        instance.pass("written");
        producer.sendOffsetsToTransaction(positions, consumer.groupMetadata());
        instance.pass("positioned");
        producer.commitTransaction();
    }
}
