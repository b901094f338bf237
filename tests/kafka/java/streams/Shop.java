import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.StateRestoreListener;

/**
 * A Kafka Streams application, with the settings in the file that its argument names. Its topics begin with its id.
 * It counts the visits to each page in each minute, and joins each user's address with that user's plan.
 */
public final class Shop {
    private Shop() {}

    public static void main(String[] args) throws IOException {
        var settings = new Properties();
        try (var file = Files.newInputStream(Path.of(args[0]))) {
            settings.load(file);
        }
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        var streams = new KafkaStreams(topology(settings.getProperty(StreamsConfig.APPLICATION_ID_CONFIG)), settings);
        streams.setGlobalStateRestoreListener(new RestoreReport());
        // By default it would stay in its group, and the next run would wait for its session to end.
        var leaving = CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(leaving)));
        streams.start();
    }

    private static Topology topology(String id) {
        var builder = new StreamsBuilder();
        builder.<String, String>stream(id + "-visits")
            .groupBy((user, page) -> page, Grouped.as("pages"))
            .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofHours(1)))
            .count(Materialized.as("counts"))
            .toStream()
            .map((page, count) -> KeyValue.pair(page.key() + "@" + page.window().start(), count.toString()))
            .to(id + "-counts");

        KTable<String, String> addresses = builder.table(id + "-addresses", Materialized.as("addresses"));
        KTable<String, String> plans = builder.table(id + "-plans", Materialized.as("plans"));
        addresses.join(plans, (address, plan) -> address + "+" + plan).toStream().to(id + "-customers");
        return builder.build();
    }

    /** Prints `restored CHANGELOG RECORDS` for each partition. */
    private static final class RestoreReport implements StateRestoreListener {
        @Override
        public void onRestoreStart(TopicPartition changelog, String store, long start, long end) {}

        @Override
        public void onBatchRestored(TopicPartition changelog, String store, long end, long records) {}

        @Override
        public void onRestoreEnd(TopicPartition changelog, String store, long records) {
            System.out.println("restored " + changelog.topic() + " " + records);
        }
    }
}
