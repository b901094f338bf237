import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/**
 * Follows each of `files` in a task of its own, and writes its lines to `topic` under the file's name. Only the offsets
 * that Connect keeps tell a new task where to go on.
 */
public final class LineSource extends SourceConnector {
    private Map<String, String> settings;

    @Override
    public void start(Map<String, String> settings) {
        this.settings = settings;
    }

    @Override
    public List<Map<String, String>> taskConfigs(int maxTasks) {
        var files = Arrays.stream(settings.get("files").split(","));
        return files.map(file -> Map.of("file", file, "topic", settings.get("topic"))).toList();
    }

    @Override
    public Class<? extends Task> taskClass() {
        return Follower.class;
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public String version() {
        return "1";
    }

    @Override
    public void stop() {}

    public static final class Follower extends SourceTask {
        private static final long IDLE_MS = 50;

        private Path file;
        private String topic;
        private Map<String, String> partition;
        private int linesRead;

        @Override
        public void start(Map<String, String> settings) {
            file = Path.of(settings.get("file"));
            topic = settings.get("topic");
            partition = Map.of("file", file.getFileName().toString());
            var offset = context.offsetStorageReader().offset(partition);
            linesRead = offset == null ? 0 : ((Number) offset.get("lines")).intValue();
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            var records = new ArrayList<SourceRecord>();
            var lines = wholeLines();
            while (linesRead < lines.size()) {
                var line = lines.get(linesRead++);
                var offset = Map.of("lines", linesRead);
                var text = Schema.STRING_SCHEMA;
                records.add(new SourceRecord(partition, offset, topic, text, partition.get("file"), text, line));
            }
            if (records.isEmpty()) {
                Thread.sleep(IDLE_MS);
            }
            return records;
        }

        private List<String> wholeLines() {
            try {
                var text = Files.readString(file);
                return text.substring(0, text.lastIndexOf('\n') + 1).lines().toList();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void stop() {}
    }
}
