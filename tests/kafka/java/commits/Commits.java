import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Times transactions of one small record for each of three partitions. Its arguments are a bootstrap list and the
 * client's `retry.backoff.ms`. It reads one order a line, so that one warm JVM serves all turns.
 *
 * <pre>
 * rate TOPIC PRODUCERS MILLISECONDS    Prints the commits a second of all the producers together.
 * delay TOPIC MILLISECONDS             Prints, for each transaction, the microseconds from calling commit until a
 *                                      read_committed consumer has all three records.
 * </pre>
 */
public final class Commits {
    private static final int PARTITIONS = 3;
    private static final int VALUE_BYTES = 100;
    private static final Duration PATIENCE = Duration.ofMinutes(1);

    private final String bootstrap;
    private final String backoffMs;
    private final List<KafkaProducer<byte[], byte[]>> producers = new ArrayList<>();

    private Commits(String bootstrap, String backoffMs) {
        this.bootstrap = bootstrap;
        this.backoffMs = backoffMs;
    }

    public static void main(String[] args) {
        int status = 1;
        try {
            new Commits(args[0], args[1]).obey();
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
            var length = Duration.ofMillis(Long.parseLong(words[words.length - 1]));
            if (words[0].equals("rate")) {
                System.out.println(rate(words[1], Integer.parseInt(words[2]), length));
            } else {
                System.out.println(String.join(" ", delays(words[1], length).stream().map(String::valueOf).toList()));
            }
        }
    }

    private double rate(String topic, int count, Duration length) throws ExecutionException, InterruptedException {
        var chosen = IntStream.range(0, count).mapToObj(this::producer).toList();
        var threads = Executors.newFixedThreadPool(count);
        long began = System.nanoTime();
        var loops = chosen.stream().<Callable<Integer>>map(producer -> () -> {
            int commits = 0;
            for (; System.nanoTime() - began < length.toNanos(); commits++) {
                begin(producer, topic);
                producer.commitTransaction();
            }
            return commits;
        });
        int commits = 0;
        for (var loop : threads.invokeAll(loops.toList())) {
            commits += loop.get();
        }
        double seconds = (System.nanoTime() - began) / 1e9;
        threads.shutdown();
        return commits / seconds;
    }

    /** The records are acknowledged before the clock starts, and one transaction is read before the next begins. */
    private List<Long> delays(String topic, Duration length) throws ExecutionException, InterruptedException {
        var producer = producer(0);
        var consumer = consumerAtTheEnd(topic);
        var arrivals = new ArrayBlockingQueue<Long>(1);
        var thread = Executors.newSingleThreadExecutor();
        var reading = thread.submit(() -> read(consumer, arrivals));
        var delays = new ArrayList<Long>();
        long began = System.nanoTime();
        while (System.nanoTime() - began < length.toNanos()) {
            for (var sent : begin(producer, topic)) {
                sent.get();
            }
            long called = System.nanoTime();
            producer.commitTransaction();
            Long arrived = arrivals.poll(PATIENCE.toSeconds(), TimeUnit.SECONDS);
            if (arrived == null || arrived < called) {
                throw new IllegalStateException("a transaction was not read, or was read before its commit");
            }
            delays.add((arrived - called) / 1000);
        }
        consumer.wakeup();
        thread.shutdown();
        reading.get();
        return delays;
    }

    private static Void read(KafkaConsumer<byte[], byte[]> consumer, BlockingQueue<Long> arrivals) {
        try (consumer) {
            for (int records = 0; ; records %= PARTITIONS) {
                records += consumer.poll(PATIENCE).count();
                if (records == PARTITIONS) {
                    arrivals.add(System.nanoTime());
                }
            }
        } catch (WakeupException turnIsOver) {
            return null;
        }
    }

    private static List<Future<RecordMetadata>> begin(KafkaProducer<byte[], byte[]> producer, String topic) {
        producer.beginTransaction();
        return IntStream.range(0, PARTITIONS)
            .mapToObj(partition -> producer.send(new ProducerRecord<>(topic, partition, null, new byte[VALUE_BYTES])))
            .toList();
    }

    private KafkaProducer<byte[], byte[]> producer(int number) {
        while (producers.size() <= number) {
            var settings = Map.<String, Object>of(
                "bootstrap.servers", bootstrap,
                "transactional.id", "commits-" + producers.size(),
                "retry.backoff.ms", backoffMs,
                "linger.ms", 0);
            var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
            producer.initTransactions();
            producers.add(producer);
        }
        return producers.get(number);
    }

    private KafkaConsumer<byte[], byte[]> consumerAtTheEnd(String topic) {
        var settings = Map.<String, Object>of("bootstrap.servers", bootstrap, "isolation.level", "read_committed");
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var partitions = IntStream.range(0, PARTITIONS).mapToObj(it -> new TopicPartition(topic, it)).toList();
        consumer.assign(partitions);
        consumer.seekToEnd(partitions);
        partitions.forEach(consumer::position);
        return consumer;
    }
}
