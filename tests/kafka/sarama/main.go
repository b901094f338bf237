// Writes keyed records with sarama's idempotent producer, then reads them in a group and prints their values.
//
// Usage: sarama BOOTSTRAP TOPIC GROUP FIRST COUNT. The values are the numbers from FIRST on.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/Shopify/sarama"
)

type printer struct {
	left int64
	done context.CancelFunc
}

func (*printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (p *printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(string(message.Value))
		session.MarkMessage(message, "")
		if atomic.AddInt64(&p.left, -1) == 0 {
			p.done()
		}
	}
	return nil
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func number(text string) int {
	parsed, err := strconv.Atoi(text)
	check(err)
	return parsed
}

func main() {
	nodes, topic, group := strings.Split(os.Args[1], ","), os.Args[2], os.Args[3]
	first, count := number(os.Args[4]), number(os.Args[5])

	config := sarama.NewConfig()
	config.Version = sarama.V2_1_0_0
	config.Net.MaxOpenRequests = 1
	config.Producer.Idempotent = true
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Compression = sarama.CompressionSnappy
	config.Producer.Return.Successes = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest

	producer, err := sarama.NewSyncProducer(nodes, config)
	check(err)
	var messages []*sarama.ProducerMessage
	for value := first; value < first+count; value++ {
		text := sarama.StringEncoder(strconv.Itoa(value))
		messages = append(messages, &sarama.ProducerMessage{Topic: topic, Key: text, Value: text})
	}
	check(producer.SendMessages(messages))
	check(producer.Close())

	member, err := sarama.NewConsumerGroup(nodes, group, config)
	check(err)
	reading, done := context.WithCancel(context.Background())
	handler := &printer{left: int64(count), done: done}
	for reading.Err() == nil {
		check(member.Consume(reading, []string{topic}, handler))
	}
	check(member.Close())
}
