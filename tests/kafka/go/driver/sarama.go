package main

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/IBM/sarama"
	"github.com/xdg-go/scram"
)

// saramaClient connects when it is first used, as the other libraries do.
type saramaClient struct {
	producer func() sarama.AsyncProducer
	admin    func() sarama.ClusterAdmin
}

func newSarama() client {
	admin := func() sarama.ClusterAdmin { return must(sarama.NewClusterAdmin(bootstrap, saramaConfig())) }
	return saramaClient{sync.OnceValue(saramaProducer), sync.OnceValue(admin)}
}

func saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Consumer.Return.Errors = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	if careful {
		config.Producer.RequiredAcks = sarama.WaitForAll
	}
	if secured {
		config.Net.TLS.Enable = true
		config.Net.TLS.Config = tlsConfig()
		config.Net.SASL.Enable = true
		config.Net.SASL.Mechanism = sarama.SASLTypeSCRAMSHA512
		config.Net.SASL.User = user
		config.Net.SASL.Password = password
		config.Net.SASL.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &conversation{} }
	}
	return config
}

// conversation is the SCRAM that sarama leaves to its users.
type conversation struct{ *scram.ClientConversation }

func (c *conversation) Begin(user, password, actingAs string) error {
	c.ClientConversation = must(scram.SHA512.NewClient(user, password, actingAs)).NewConversation()
	return nil
}

func saramaProducer() sarama.AsyncProducer {
	producer := must(sarama.NewAsyncProducer(bootstrap, saramaConfig()))
	go func() {
		for {
			select {
			case message := <-producer.Successes():
				settled(must(message.Value.Encode()), message.Partition, message.Offset, nil)
			case failure := <-producer.Errors():
				settled(must(failure.Msg.Value.Encode()), 0, 0, failure.Err)
			}
		}
	}()
	return producer
}

func (s saramaClient) send(topic, key, value string) {
	message := sarama.ProducerMessage{Topic: topic, Key: sarama.StringEncoder(key), Value: sarama.StringEncoder(value)}
	s.producer().Input() <- &message
}

func (s saramaClient) consume(ctx context.Context, group, topic string) error {
	consumer, err := sarama.NewConsumerGroup(bootstrap, group, saramaConfig())
	if err != nil {
		return err
	}
	go func() {
		for err := range consumer.Errors() {
			warn(err)
		}
	}()
	// Each call lasts for one generation of the group.
	for ctx.Err() == nil {
		if err := consumer.Consume(ctx, []string{topic}, handler{}); err != nil {
			warn(err)
		}
	}
	return consumer.Close()
}

type handler struct{}

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		read(message.Value, message.Partition, message.Offset)
		session.MarkMessage(message, "")
	}
	return nil
}

func (s saramaClient) createTopic(topic string, partitions int) error {
	return s.admin().CreateTopic(topic, &sarama.TopicDetail{NumPartitions: int32(partitions), ReplicationFactor: -1}, false)
}

func (s saramaClient) deleteTopic(topic string) error {
	return s.admin().DeleteTopic(topic)
}

func (s saramaClient) addPartitions(topic string, total int) error {
	return s.admin().CreatePartitions(topic, int32(total), nil, false)
}

func (s saramaClient) partitions(topic string) (int, error) {
	topics, err := s.admin().DescribeTopics([]string{topic})
	if err != nil {
		return 0, err
	}
	return len(topics[0].Partitions), failure(topics[0].Err)
}

func (s saramaClient) setConfig(topic, name, value string) error {
	entries := map[string]sarama.IncrementalAlterConfigsEntry{name: {Value: &value}}
	return s.admin().IncrementalAlterConfig(sarama.TopicResource, topic, entries, false)
}

func (s saramaClient) config(topic, name string) (string, error) {
	resource := sarama.ConfigResource{Type: sarama.TopicResource, Name: topic, ConfigNames: []string{name}}
	entries, err := s.admin().DescribeConfig(resource)
	if err != nil {
		return "", err
	}
	return entries[0].Value, nil
}

func (s saramaClient) groups() ([]string, error) {
	groups, err := s.admin().ListConsumerGroups()
	return slices.Collect(maps.Keys(groups)), err
}

func (s saramaClient) members(group string) (int, error) {
	groups, err := s.admin().DescribeConsumerGroups([]string{group})
	if err != nil {
		return 0, err
	}
	return len(groups[0].Members), failure(groups[0].Err)
}

func (s saramaClient) committed(group, topic string) (total int64, err error) {
	offsets, err := s.admin().ListConsumerGroupOffsets(group, nil)
	if err != nil {
		return 0, err
	}
	for _, block := range offsets.Blocks[topic] {
		total += max(block.Offset, 0)
	}
	return total, failure(offsets.Err)
}

func (s saramaClient) deleteGroup(group string) error {
	return s.admin().DeleteConsumerGroup(group)
}

func (s saramaClient) allowReading(principal, topic string) error {
	return s.admin().CreateACLs([]*sarama.ResourceAcls{{
		Resource: sarama.Resource{
			ResourceType:        sarama.AclResourceTopic,
			ResourceName:        topic,
			ResourcePatternType: sarama.AclPatternLiteral,
		},
		Acls: []*sarama.Acl{{
			Principal:      principal,
			Host:           "*",
			Operation:      sarama.AclOperationRead,
			PermissionType: sarama.AclPermissionAllow,
		}},
	}})
}

func (s saramaClient) readers(topic string) (principals []string, err error) {
	resources, err := s.admin().ListAcls(sarama.AclFilter{
		ResourceType:              sarama.AclResourceTopic,
		ResourceName:              &topic,
		ResourcePatternTypeFilter: sarama.AclPatternLiteral,
		Operation:                 sarama.AclOperationRead,
		PermissionType:            sarama.AclPermissionAllow,
	})
	for _, resource := range resources {
		for _, acl := range resource.Acls {
			principals = append(principals, acl.Principal)
		}
	}
	return principals, err
}

func failure(code sarama.KError) error {
	if code == sarama.ErrNoError {
		return nil
	}
	return code
}
