import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Materialized;

/**
 * The bank's job in Kafka Streams. It also keeps each account's balance, so its transactions span a repartition topic
 * and a changelog. It takes its transactional id from its state directory, and gives a transaction 10 s.
 */
public final class Balances {
    private Balances() {}

    public static void main(String[] args) {
        var instance = Instance.of(args);
        var settings = instance.settings();
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, instance.job());
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.STATE_DIR_CONFIG, instance.home().resolve("state").toString());
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        // Without a cache every entry is written, and not only an account's last one in each transaction.
        settings.put(StreamsConfig.STATESTORE_CACHE_MAX_BYTES_CONFIG, 0);
        settings.put("linger.ms", 5);
        settings.put("session.timeout.ms", 6000);
        settings.put("heartbeat.interval.ms", 500);
        var streams = new KafkaStreams(topology(instance), settings);
        streams.setUncaughtExceptionHandler(error -> {
            Instance.report(error);
            return StreamThreadExceptionResponse.REPLACE_THREAD;
        });
        streams.start();
    }

    private static Topology topology(Instance instance) {
        var builder = new StreamsBuilder();
        var entries = builder.<String, String>stream(instance.job() + "-transfers")
            .flatMapValues(Instance::entries)
            .map((none, entry) -> KeyValue.pair(entry.getKey(), entry.getValue()))
            .groupByKey(Grouped.as("accounts"))
            .aggregate(() -> "0", Balances::withBalance, Materialized.as("balances"))
            .toStream();
        entries.to(instance.job() + "-entries");
        // Streams sends its positions and commits in one call, so both traps lie just after a write.
        entries.foreach((account, entry) -> {
            instance.pass("written");
            instance.pass("positioned");
        });
        return builder.build();
    }

    private static String withBalance(String account, String entry, String previous) {
        return entry + " " + (lastNumber(previous) + lastNumber(entry));
    }

    private static long lastNumber(String words) {
        return Long.parseLong(words.substring(words.lastIndexOf(' ') + 1));
    }
}
