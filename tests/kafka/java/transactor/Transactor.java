import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Lets the cases make transactions with Kafka's Java client, on the cluster that its argument names. It reads one order
 * a line, and answers `ok` with the words that were asked for, or `error` with the innermost exception's name.
 * transactional_clients.py describes the orders.
 */
public final class Transactor {
    private static final Duration BRIEFLY = Duration.ofMillis(20);

    private final String bootstrap;
    private final List<KafkaProducer<String, String>> producers = new ArrayList<>();
    private final Map<String, KafkaConsumer<String, String>> members = new HashMap<>();
    private final List<ConsumerGroupMetadata> memberships = new ArrayList<>();

    private Transactor(String bootstrap) {
        this.bootstrap = bootstrap;
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        var transactor = new Transactor(args[0]);
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String order = orders.readLine(); order != null; order = orders.readLine()) {
            try {
                System.out.println("ok " + transactor.obey(order.split(" ")));
            } catch (KafkaException | ExecutionException error) {
                error.printStackTrace();
                Throwable cause = error;
                while (cause.getCause() != null) {
                    cause = cause.getCause();
                }
                System.out.println("error " + cause.getClass().getSimpleName());
            }
        }
        System.exit(0);
    }

    private Object obey(String[] words) throws ExecutionException, InterruptedException {
        return switch (words[0]) {
            case "start" -> start(words[1], words[2]);
            case "read" -> read(partition(words, 1), words[3]);
            case "end" -> end(partition(words, 1), words[3]);
            case "join" -> join(words[1], Arrays.asList(words).subList(2, words.length));
            case "position" -> position(words[1], partition(words, 2), Duration.ofMillis(Long.parseLong(words[4])));
            case "forget" -> forget();
            default -> act(producers.get(Integer.parseInt(words[1])), words);
        };
    }

    private String act(KafkaProducer<String, String> producer, String[] words)
        throws ExecutionException, InterruptedException {
        switch (words[0]) {
            case "begin" -> producer.beginTransaction();
            case "commit" -> producer.commitTransaction();
            case "abort" -> producer.abortTransaction();
            case "send" -> {
                var record = new ProducerRecord<>(words[2], Integer.valueOf(words[3]), words[4], words[5]);
                producer.send(record).get();
            }
            case "send-position" -> {
                var position = Map.of(partition(words, 3), new OffsetAndMetadata(Long.parseLong(words[5])));
                producer.sendOffsetsToTransaction(position, memberships.get(Integer.parseInt(words[2])));
            }
            default -> throw new IllegalArgumentException("there is no order " + words[0]);
        }
        return "";
    }

    private int start(String transactionalId, String timeoutMs) {
        var settings = settings("transactional.id", transactionalId, "transaction.timeout.ms", timeoutMs);
        settings.put("linger.ms", 0);
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        producers.add(producer);
        producer.initTransactions();
        return producers.size() - 1;
    }

    private String read(TopicPartition partition, String isolation) {
        var values = new ArrayList<String>();
        try (var reader = consumer("isolation.level", isolation, "auto.offset.reset", "earliest")) {
            reader.assign(Set.of(partition));
            long end = reader.endOffsets(Set.of(partition)).get(partition);
            while (reader.position(partition) < end) {
                reader.poll(BRIEFLY).forEach(record -> values.add(record.value()));
            }
        }
        return String.join(" ", values);
    }

    private long end(TopicPartition partition, String isolation) {
        try (var reader = consumer("isolation.level", isolation)) {
            return reader.endOffsets(Set.of(partition)).get(partition);
        }
    }

    private int join(String group, List<String> topics) {
        var member = member(group);
        member.subscribe(topics);
        while (member.assignment().stream().map(TopicPartition::topic).distinct().count() < topics.size()) {
            member.poll(BRIEFLY);
        }
        memberships.add(member.groupMetadata());
        return memberships.size() - 1;
    }

    private long position(String group, TopicPartition partition, Duration patience) {
        var committed = member(group).committed(Set.of(partition), patience).get(partition);
        return committed == null ? -1 : committed.offset();
    }

    private String forget() {
        producers.forEach(producer -> producer.close(Duration.ZERO));
        members.values().forEach(KafkaConsumer::close);
        producers.clear();
        members.clear();
        memberships.clear();
        return "";
    }

    private KafkaConsumer<String, String> member(String group) {
        return members.computeIfAbsent(group, id -> consumer("group.id", id, "isolation.level", "read_committed"));
    }

    private KafkaConsumer<String, String> consumer(String... namesAndValues) {
        var settings = settings(namesAndValues);
        // Closing a consumer waits for its last fetch.
        settings.put("fetch.max.wait.ms", 10);
        settings.put("enable.auto.commit", false);
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    private Map<String, Object> settings(String... namesAndValues) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", bootstrap, "retry.backoff.ms", 10));
        for (int at = 0; at < namesAndValues.length; at += 2) {
            settings.put(namesAndValues[at], namesAndValues[at + 1]);
        }
        return settings;
    }

    private static TopicPartition partition(String[] words, int at) {
        return new TopicPartition(words[at], Integer.parseInt(words[at + 1]));
    }
}
