package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

type franz struct {
	producer *kgo.Client
	admin    *kadm.Client
	// membership has a member's options beyond its group and its topic.
	membership []kgo.Opt
}

var background = context.Background()

func newFranz() client {
	producer := franzClient()
	return franz{producer: producer, admin: kadm.NewClient(producer)}
}

func franzClient(options ...kgo.Opt) *kgo.Client {
	options = append(options, kgo.SeedBrokers(bootstrap...))
	if secured {
		login := scram.Auth{User: user, Pass: password}
		options = append(options, kgo.DialTLSConfig(tlsConfig()), kgo.SASL(login.AsSha512Mechanism()))
	}
	return must(kgo.NewClient(options...))
}

func (f franz) send(topic, key, value string) {
	record := &kgo.Record{Topic: topic, Key: []byte(key), Value: []byte(value)}
	f.producer.Produce(background, record, func(record *kgo.Record, err error) {
		settled(record.Value, record.Partition, record.Offset, err)
	})
}

// on gives a copy that joins on these terms, which are the protocol and perhaps an instance id.
func (f franz) on(terms []string, topic string) franz {
	const often = 100 * time.Millisecond
	f.membership = []kgo.Opt{
		kgo.AutoCommitInterval(often),
		kgo.FetchMaxWait(often),
		kgo.HeartbeatInterval(often),
		kgo.OnPartitionsAssigned(reporter("assigned")),
		kgo.OnPartitionsLost(reporter("revoked")),
		kgo.OnPartitionsRevoked(func(ctx context.Context, consumer *kgo.Client, topics map[string][]int32) {
			// This takes the place of the library's own commit.
			if err := consumer.CommitUncommittedOffsets(background); err != nil {
				warn(err)
			}
			reporter("revoked")(ctx, consumer, topics)
		}),
	}
	if terms[0] == "consumer" {
		f.membership = append(f.membership, kgo.ServerSideBalancer())
	}
	if len(terms) > 1 {
		f.membership = append(f.membership, kgo.InstanceID(terms[1]))
	}
	if strings.HasPrefix(topic, "^") {
		f.membership = append(f.membership, kgo.ConsumeRegex())
	}
	return f
}

func reporter(change string) func(context.Context, *kgo.Client, map[string][]int32) {
	return func(_ context.Context, _ *kgo.Client, topics map[string][]int32) {
		words := []any{change, time.Now().UnixMicro()}
		for topic, partitions := range topics {
			for _, partition := range partitions {
				words = append(words, fmt.Sprintf("%s:%d", topic, partition))
			}
		}
		out.Println(words...)
	}
}

func (f franz) consume(ctx context.Context, group, topic string) error {
	consumer := franzClient(append(f.membership, kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic))...)
	defer consumer.Close()
	for ctx.Err() == nil {
		fetches := consumer.PollFetches(ctx)
		fetches.EachRecord(func(record *kgo.Record) { read(record.Value, record.Partition, record.Offset) })
		if err := fetches.Err(); err != nil && ctx.Err() == nil {
			warn(err)
		}
	}
	if err := consumer.CommitUncommittedOffsets(background); err != nil {
		warn(err)
	}
	return nil
}

func (f franz) createTopic(topic string, partitions int) error {
	_, err := f.admin.CreateTopic(background, int32(partitions), -1, nil, topic)
	return err
}

func (f franz) deleteTopic(topic string) error {
	_, err := f.admin.DeleteTopic(background, topic)
	return err
}

func (f franz) addPartitions(topic string, total int) error {
	results, err := f.admin.UpdatePartitions(background, total, topic)
	return errors.Join(err, results.Error())
}

func (f franz) partitions(topic string) (int, error) {
	topics, err := f.admin.ListTopics(background, topic)
	return len(topics[topic].Partitions), errors.Join(err, topics.Error())
}

func (f franz) setConfig(topic, name, value string) error {
	results, err := f.admin.AlterTopicConfigs(background, []kadm.AlterConfig{{Name: name, Value: &value}}, topic)
	if err != nil {
		return err
	}
	return results[0].Err
}

func (f franz) config(topic, name string) (string, error) {
	results, err := f.admin.DescribeTopicConfigs(background, topic)
	if err != nil {
		return "", err
	}
	for _, config := range results[0].Configs {
		if config.Key == name {
			return config.MaybeValue(), nil
		}
	}
	return "", missing(name)
}

func (f franz) groups() ([]string, error) {
	groups, err := f.admin.ListGroups(background)
	return groups.Groups(), err
}

func (f franz) members(group string) (int, error) {
	// Each of the two calls knows one type of group.
	if groups, err := f.admin.DescribeConsumerGroups(background, group); err == nil && groups[group].Err == nil {
		return len(groups[group].Members), nil
	}
	groups, err := f.admin.DescribeGroups(background, group)
	return len(groups[group].Members), errors.Join(err, groups.Error())
}

func (f franz) committed(group, topic string) (total int64, err error) {
	offsets, err := f.admin.FetchOffsets(background, group)
	for _, offset := range offsets[topic] {
		total += max(offset.At, 0)
	}
	return total, errors.Join(err, offsets.Error())
}

func (f franz) deleteGroup(group string) error {
	_, err := f.admin.DeleteGroup(background, group)
	return err
}

func reading(topic string) *kadm.ACLBuilder {
	return kadm.NewACLs().Topics(topic).ResourcePatternType(kadm.ACLPatternLiteral).Operations(kadm.OpRead)
}

func (f franz) allowReading(principal, topic string) error {
	results, err := f.admin.CreateACLs(background, reading(topic).Allow(principal))
	if err != nil {
		return err
	}
	return results[0].Err
}

func (f franz) readers(topic string) (principals []string, err error) {
	results, err := f.admin.DescribeACLs(background, reading(topic).Allow().AllowHosts())
	if err != nil {
		return nil, err
	}
	for _, acl := range results[0].Described {
		principals = append(principals, acl.Principal)
	}
	return principals, results[0].Err
}
