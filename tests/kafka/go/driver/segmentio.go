package main

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/scram"
)

// segmentio is kafka-go.
type segmentio struct {
	writer *kafka.Writer
	admin  *kafka.Client
	dialer *kafka.Dialer
}

func newSegmentio() client {
	transport := kafka.DefaultTransport
	dialer := *kafka.DefaultDialer
	if secured {
		dialer.TLS = tlsConfig()
		dialer.SASLMechanism = must(scram.Mechanism(scram.SHA512, user, password))
		transport = &kafka.Transport{TLS: dialer.TLS, SASL: dialer.SASLMechanism}
	}
	writer := &kafka.Writer{Addr: kafka.TCP(bootstrap...), Transport: transport, Async: true, Completion: completed}
	if careful {
		writer.RequiredAcks = kafka.RequireAll
	}
	return segmentio{writer, &kafka.Client{Addr: writer.Addr, Transport: transport}, &dialer}
}

func completed(messages []kafka.Message, err error) {
	for _, message := range messages {
		if careful {
			settled(message.Value, int32(message.Partition), message.Offset, err)
		} else {
			// By default the writer asks for no answer, and so does not learn where a record is.
			settled(message.Value, -1, -1, err)
		}
	}
}

func (s segmentio) send(topic, key, value string) {
	message := kafka.Message{Topic: topic, Key: []byte(key), Value: []byte(value)}
	if err := s.writer.WriteMessages(background, message); err != nil {
		settled(message.Value, 0, 0, err)
	}
}

func (s segmentio) consume(ctx context.Context, group, topic string) error {
	config := kafka.ReaderConfig{
		Brokers:     bootstrap,
		GroupID:     group,
		Topic:       topic,
		Dialer:      s.dialer,
		ErrorLogger: log.Default(),
	}
	if secured {
		// Closing waits for the last fetch, which by default takes ten seconds.
		config.MaxWait = time.Second
	}
	reader := kafka.NewReader(config)
	for ctx.Err() == nil {
		message, err := reader.FetchMessage(ctx)
		if err == nil {
			read(message.Value, int32(message.Partition), message.Offset)
			err = reader.CommitMessages(background, message)
		}
		if err != nil && ctx.Err() == nil {
			warn(err)
		}
	}
	return reader.Close()
}

func (s segmentio) createTopic(topic string, partitions int) error {
	topics := []kafka.TopicConfig{{Topic: topic, NumPartitions: partitions, ReplicationFactor: -1}}
	response, err := s.admin.CreateTopics(background, &kafka.CreateTopicsRequest{Topics: topics})
	if err != nil {
		return err
	}
	return response.Errors[topic]
}

func (s segmentio) deleteTopic(topic string) error {
	response, err := s.admin.DeleteTopics(background, &kafka.DeleteTopicsRequest{Topics: []string{topic}})
	if err != nil {
		return err
	}
	return response.Errors[topic]
}

func (s segmentio) addPartitions(topic string, total int) error {
	topics := []kafka.TopicPartitionsConfig{{Name: topic, Count: int32(total)}}
	response, err := s.admin.CreatePartitions(background, &kafka.CreatePartitionsRequest{Topics: topics})
	if err != nil {
		return err
	}
	return response.Errors[topic]
}

// partitions asks on a connection of its own, because the admin client answers from a cache that lags by seconds.
func (s segmentio) partitions(topic string) (int, error) {
	connection, err := s.dialer.Dial("tcp", bootstrap[0])
	if err != nil {
		return 0, err
	}
	defer connection.Close()
	// Naming the topic would create it.
	partitions, err := connection.ReadPartitions()
	count := 0
	for _, partition := range partitions {
		if partition.Topic == topic {
			count++
		}
	}
	if count == 0 {
		return 0, errors.Join(err, missing(topic))
	}
	return count, nil
}

func (s segmentio) setConfig(topic, name, value string) error {
	resources := []kafka.IncrementalAlterConfigsRequestResource{{
		ResourceType: kafka.ResourceTypeTopic,
		ResourceName: topic,
		Configs:      []kafka.IncrementalAlterConfigsRequestConfig{{Name: name, Value: value}},
	}}
	response, err := s.admin.IncrementalAlterConfigs(background, &kafka.IncrementalAlterConfigsRequest{Resources: resources})
	if err != nil {
		return err
	}
	return response.Resources[0].Error
}

func (s segmentio) config(topic, name string) (string, error) {
	resources := []kafka.DescribeConfigRequestResource{
		{ResourceType: kafka.ResourceTypeTopic, ResourceName: topic, ConfigNames: []string{name}},
	}
	response, err := s.admin.DescribeConfigs(background, &kafka.DescribeConfigsRequest{Resources: resources})
	if err != nil {
		return "", err
	}
	if err := response.Resources[0].Error; err != nil {
		return "", err
	}
	return response.Resources[0].ConfigEntries[0].ConfigValue, nil
}

func (s segmentio) groups() (names []string, err error) {
	response, err := s.admin.ListGroups(background, &kafka.ListGroupsRequest{})
	if err != nil {
		return nil, err
	}
	for _, group := range response.Groups {
		names = append(names, group.GroupID)
	}
	return names, response.Error
}

func (s segmentio) members(group string) (int, error) {
	response, err := s.admin.DescribeGroups(background, &kafka.DescribeGroupsRequest{GroupIDs: []string{group}})
	if err != nil {
		return 0, err
	}
	return len(response.Groups[0].Members), response.Groups[0].Error
}

func (s segmentio) committed(group, topic string) (total int64, err error) {
	response, err := s.admin.OffsetFetch(background, &kafka.OffsetFetchRequest{GroupID: group})
	if err != nil {
		return 0, err
	}
	for _, partition := range response.Topics[topic] {
		total += max(partition.CommittedOffset, 0)
	}
	return total, response.Error
}

func (s segmentio) deleteGroup(group string) error {
	response, err := s.admin.DeleteGroups(background, &kafka.DeleteGroupsRequest{GroupIDs: []string{group}})
	if err != nil {
		return err
	}
	return response.Errors[group]
}

func (s segmentio) allowReading(principal, topic string) error {
	response, err := s.admin.CreateACLs(background, &kafka.CreateACLsRequest{ACLs: []kafka.ACLEntry{{
		ResourceType:        kafka.ResourceTypeTopic,
		ResourceName:        topic,
		ResourcePatternType: kafka.PatternTypeLiteral,
		Principal:           principal,
		Host:                "*",
		Operation:           kafka.ACLOperationTypeRead,
		PermissionType:      kafka.ACLPermissionTypeAllow,
	}}})
	if err != nil {
		return err
	}
	return errors.Join(response.Errors...)
}

func (s segmentio) readers(topic string) (principals []string, err error) {
	response, err := s.admin.DescribeACLs(background, &kafka.DescribeACLsRequest{Filter: kafka.ACLFilter{
		ResourceTypeFilter:        kafka.ResourceTypeTopic,
		ResourceNameFilter:        topic,
		ResourcePatternTypeFilter: kafka.PatternTypeLiteral,
		Operation:                 kafka.ACLOperationTypeRead,
		PermissionType:            kafka.ACLPermissionTypeAllow,
	}})
	if err != nil {
		return nil, err
	}
	for _, resource := range response.Resources {
		for _, acl := range resource.ACLs {
			principals = append(principals, acl.Principal)
		}
	}
	return principals, response.Error
}
