// Lets the cases use KafkaJS. harness/drivers.py describes what it reads and prints.
"use strict";

const fs = require("node:fs");
const readline = require("node:readline");
const kafkajs = require("kafkajs");

const { BOOTSTRAP, AUTHORITY, SCRAM_USER, SCRAM_PASSWORD } = process.env;
const security = SCRAM_USER && {
  ssl: { ca: fs.readFileSync(AUTHORITY) },
  sasl: { mechanism: "scram-sha-512", username: SCRAM_USER, password: SCRAM_PASSWORD },
};
// Its own logger would write among the answers.
const logCreator = () => ({ label, log }) => console.error(label, JSON.stringify(log));
const kafka = new kafkajs.Kafka({ brokers: BOOTSTRAP.split(","), logCreator, ...security });

const say = (...words) => console.log(words.join(" ").replaceAll("\n", " "));

/** A function that gives the client, and connects it the first time. */
function connected(client) {
  let connecting;
  return () => (connecting ??= client.connect().then(() => client));
}

const producer = connected(kafka.producer());
const admin = connected(kafka.admin());
let member;

async function send(topic, key, value) {
  try {
    const [place] = await (await producer()).send({ topic, messages: [{ key, value }] });
    say("delivered", value, place.partition, place.baseOffset);
  } catch (error) {
    say("failed", value, error);
  }
}

async function join(groupId, topic) {
  // Leaving waits for the last fetch, which by default takes five seconds.
  member = kafka.consumer({ groupId, ...(security && { maxWaitTimeInMs: 500 }) });
  member.on(member.events.CRASH, ({ payload }) => say(payload.restart ? "warning" : "fatal", payload.error));
  await member.connect();
  await member.subscribe({ topic, fromBeginning: true });
  const eachMessage = async ({ partition, message }) => say("read", message.value ?? "NULL", partition, message.offset);
  member.run({ eachMessage }).catch((error) => say("fatal", error));
}

const configsOf = (name) => ({ type: kafkajs.ConfigResourceTypes.TOPIC, name });
const reading = (resourceName) => ({
  resourceType: kafkajs.AclResourceTypes.TOPIC,
  resourceName,
  resourcePatternType: kafkajs.ResourcePatternTypes.LITERAL,
  operation: kafkajs.AclOperationTypes.READ,
  permissionType: kafkajs.AclPermissionTypes.ALLOW,
});

const administration = {
  async "create-topic"(admin, topic, partitions) {
    if (!(await admin.createTopics({ topics: [{ topic, numPartitions: Number(partitions) }] }))) {
      throw new Error("the topic exists");
    }
  },
  async "delete-topic"(admin, topic) {
    await admin.deleteTopics({ topics: [topic] });
  },
  async "add-partitions"(admin, topic, total) {
    await admin.createPartitions({ topicPartitions: [{ topic, count: Number(total) }] });
  },
  async partitions(admin, topic) {
    const { topics } = await admin.fetchTopicMetadata({ topics: [topic] });
    return topics[0].partitions.length;
  },
  async "set-config"(admin, topic, name, value) {
    await admin.alterConfigs({ resources: [{ ...configsOf(topic), configEntries: [{ name, value }] }] });
  },
  async config(admin, topic, name) {
    const { resources } = await admin.describeConfigs({ resources: [{ ...configsOf(topic), configNames: [name] }] });
    return resources[0].configEntries[0].configValue;
  },
  async groups(admin) {
    const { groups } = await admin.listGroups();
    return groups.map((it) => it.groupId).join(" ");
  },
  async members(admin, group) {
    const { groups } = await admin.describeGroups([group]);
    return groups[0].members.length;
  },
  async committed(admin, groupId, topic) {
    const [{ partitions }] = await admin.fetchOffsets({ groupId, topics: [topic] });
    return partitions.reduce((total, it) => total + Math.max(Number(it.offset), 0), 0);
  },
  async "delete-group"(admin, group) {
    await admin.deleteGroups([group]);
  },
  async "allow-reading"(admin, principal, topic) {
    await admin.createAcls({ acl: [{ ...reading(topic), principal, host: "*" }] });
  },
  async readers(admin, topic) {
    const { resources } = await admin.describeAcls(reading(topic));
    return resources.flatMap((it) => it.acls.map((acl) => acl.principal)).join(" ");
  },
};

async function obey(verb, args) {
  if (verb === "join") return join(...args);
  if (verb === "leave") return member.disconnect();
  return administration[verb](await admin(), ...args);
}

readline
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const [verb, ...args] = line.split(" ");
    if (verb === "send") {
      send(...args);
    } else {
      obey(verb, args).then(
        (answer) => say("ok", answer ?? ""),
        (error) => say("error", error),
      );
    }
  })
  .on("close", () => process.exit());
