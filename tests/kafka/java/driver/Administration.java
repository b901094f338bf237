import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AccessControlEntryFilter;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;

/** The orders that the driver carries out with the admin client. */
final class Administration {
    private final Properties settings;
    private Admin admin;

    Administration(Properties settings) {
        this.settings = settings;
    }

    Object obey(String[] words) throws ExecutionException, InterruptedException {
        if (admin == null) {
            admin = Admin.create(settings);
        }
        KafkaFuture<?> answer = switch (words[0]) {
            case "create-topic" -> createTopic(words[1], Integer.parseInt(words[2]));
            case "delete-topic" -> admin.deleteTopics(List.of(words[1])).all();
            case "add-partitions" -> addPartitions(words[1], Integer.parseInt(words[2]));
            case "partitions" -> partitions(words[1]);
            case "set-config" -> setConfig(words[1], new ConfigEntry(words[2], words[3]));
            case "config" -> config(words[1], words[2]);
            case "groups" -> groups();
            case "members" -> members(words[1]);
            case "committed" -> committed(words[1], words[2]);
            case "delete-group" -> admin.deleteConsumerGroups(List.of(words[1])).all();
            case "allow-reading" -> allowReading(words[1], words[2]);
            case "readers" -> readers(words[1]);
            default -> throw new IllegalArgumentException("no such order: " + words[0]);
        };
        return answer.thenApply(value -> value == null ? "" : value).get();
    }

    private KafkaFuture<Void> createTopic(String topic, int partitions) {
        return admin.createTopics(List.of(new NewTopic(topic, Optional.of(partitions), Optional.empty()))).all();
    }

    private KafkaFuture<Void> addPartitions(String topic, int total) {
        return admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(total))).all();
    }

    private KafkaFuture<Integer> partitions(String topic) {
        return admin.describeTopics(List.of(topic)).topicNameValues().get(topic).thenApply(it -> it.partitions().size());
    }

    private KafkaFuture<Void> setConfig(String topic, ConfigEntry entry) {
        var change = new AlterConfigOp(entry, AlterConfigOp.OpType.SET);
        return admin.incrementalAlterConfigs(Map.of(configsOf(topic), List.of(change))).all();
    }

    private KafkaFuture<String> config(String topic, String name) {
        var resource = configsOf(topic);
        return admin.describeConfigs(List.of(resource)).values().get(resource).thenApply(it -> it.get(name).value());
    }

    // The call that replaces this one is not in Kafka 3.
    @SuppressWarnings({"deprecation", "removal"})
    private KafkaFuture<String> groups() {
        return admin.listConsumerGroups().all()
            .thenApply(groups -> groups.stream().map(it -> it.groupId()).collect(Collectors.joining(" ")));
    }

    private KafkaFuture<Integer> members(String group) {
        return admin.describeConsumerGroups(List.of(group)).all().thenApply(it -> it.get(group).members().size());
    }

    private KafkaFuture<Long> committed(String group, String topic) {
        return admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata()
            .thenApply(offsets -> offsets.entrySet().stream()
                .filter(it -> it.getKey().topic().equals(topic))
                .mapToLong(it -> it.getValue().offset())
                .sum());
    }

    private KafkaFuture<Void> allowReading(String principal, String topic) {
        var entry = new AccessControlEntry(principal, "*", AclOperation.READ, AclPermissionType.ALLOW);
        return admin.createAcls(List.of(new AclBinding(exactly(topic), entry))).all();
    }

    private KafkaFuture<String> readers(String topic) {
        var entries = new AccessControlEntryFilter(null, null, AclOperation.READ, AclPermissionType.ALLOW);
        return admin.describeAcls(new AclBindingFilter(exactly(topic).toFilter(), entries)).values()
            .thenApply(acls -> acls.stream().map(it -> it.entry().principal()).collect(Collectors.joining(" ")));
    }

    private static ConfigResource configsOf(String topic) {
        return new ConfigResource(ConfigResource.Type.TOPIC, topic);
    }

    private static ResourcePattern exactly(String topic) {
        return new ResourcePattern(ResourceType.TOPIC, topic, PatternType.LITERAL);
    }
}
