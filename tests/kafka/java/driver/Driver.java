import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Lets the cases use Kafka's Java client, with the settings in the file that its argument names.
 * harness/drivers.py describes what it reads and prints.
 */
public final class Driver {
    private final Properties settings;
    private final Administration administration;
    private KafkaProducer<String, String> producer;
    private Thread member;
    private volatile boolean isLeaving;

    private Driver(Properties settings) {
        this.settings = settings;
        this.administration = new Administration(settings);
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        var settings = new Properties();
        try (var file = Files.newInputStream(Path.of(args[0]))) {
            settings.load(file);
        }
        var driver = new Driver(settings);
        var orders = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String order = orders.readLine(); order != null; order = orders.readLine()) {
            driver.obey(order.split(" "));
        }
        System.exit(0);
    }

    private void obey(String[] words) throws InterruptedException {
        try {
            switch (words[0]) {
                case "send" -> send(words[1], words[2], words[3]);
                case "join" -> join(words[1], words[2], Arrays.asList(words).subList(3, words.length));
                case "leave" -> leave();
                default -> say("ok " + administration.obey(words));
            }
        } catch (ExecutionException error) {
            say("error " + error.getCause());
        }
    }

    private void send(String topic, String key, String value) {
        if (producer == null) {
            producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        }
        producer.send(new ProducerRecord<>(topic, key, value), (place, error) -> {
            if (error == null) {
                say("delivered " + value + " " + place.partition() + " " + place.offset());
            } else {
                say("failed " + value + " " + error);
            }
        });
    }

    private void join(String group, String topic, List<String> terms) {
        isLeaving = false;
        member = new Thread(() -> consume(group, topic, terms));
        member.start();
        say("ok");
    }

    private void leave() throws InterruptedException {
        isLeaving = true;
        member.join();
        say("ok");
    }

    /** Few applications survive an exception from `poll`, so any is fatal here. */
    private void consume(String group, String topic, List<String> terms) {
        var own = new Properties();
        own.putAll(settings);
        own.put("group.id", group);
        own.put("auto.offset.reset", "earliest");
        if (!terms.isEmpty()) {
            own.putAll(Membership.settings(terms));
        }
        try (var consumer = new KafkaConsumer<>(own, new StringDeserializer(), new StringDeserializer())) {
            if (terms.isEmpty()) {
                consumer.subscribe(List.of(topic));
            } else {
                Membership.subscribe(consumer, topic);
            }
            while (!isLeaving) {
                for (var record : consumer.poll(Duration.ofMillis(200))) {
                    var value = Objects.requireNonNullElse(record.value(), "NULL");
                    say("read " + value + " " + record.partition() + " " + record.offset());
                }
            }
        } catch (KafkaException | ReflectiveOperationException error) {
            say("fatal " + error);
        }
    }

    static void say(String line) {
        System.out.println(line.replace('\n', ' '));
    }
}
