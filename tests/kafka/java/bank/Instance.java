import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.locks.LockSupport;

/** What the bank's two jobs in Java have in common. bank/__init__.py describes their arguments, records and traps. */
record Instance(String bootstrap, String job, String transactionalId, String clientId, Path home, String protocol) {
    static Instance of(String[] args) {
        return new Instance(args[0], args[1], args[2], args[3], Path.of(args[4]), args.length > 5 ? args[5] : "classic");
    }

    /** The debit and the credit of a transfer, each with its account. */
    static List<Map.Entry<String, String>> entries(String transfer) {
        var words = transfer.split(" ");
        return List.of(Map.entry(words[1], words[0] + " -" + words[3]), Map.entry(words[2], words[0] + " " + words[3]));
    }

    Properties settings() {
        var settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        settings.put("client.id", clientId);
        return settings;
    }

    void pass(String trap) {
        var file = home.resolve(trap);
        if (Files.exists(file)) {
            System.out.println("trapped");
        }
        while (Files.exists(file)) {
            LockSupport.parkNanos(Duration.ofMillis(20).toNanos());
        }
    }

    static void report(Throwable error) {
        var cause = error;
        while (cause.getCause() != null) {
            cause = cause.getCause();
        }
        System.out.println("survived " + cause.getClass().getSimpleName());
        error.printStackTrace();
    }
}
