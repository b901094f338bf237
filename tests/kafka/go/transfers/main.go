// Command transfers is the bank's job with franz-go. bank/__init__.py describes its arguments, records and traps.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

type instance struct {
	bootstrap, job, transactionalID, clientID, home string
	isIncremental                                   bool
}

func main() {
	it := instance{os.Args[1], os.Args[2], os.Args[3], os.Args[4], os.Args[5], slices.Contains(os.Args[6:], "consumer")}
	for {
		fmt.Println("survived", it.run())
	}
}

// run returns when its session cannot go on. The session itself aborts and rewinds after a rebalance.
func (it instance) run() error {
	options := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(it.bootstrap, ",")...),
		kgo.ClientID(it.clientID),
		kgo.TransactionalID(it.transactionalID),
		kgo.TransactionTimeout(10 * time.Second),
		kgo.DefaultProduceTopic(it.job + "-entries"),
		kgo.ConsumerGroup(it.job),
		kgo.ConsumeTopics(it.job + "-transfers"),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.SessionTimeout(6 * time.Second),
		kgo.HeartbeatInterval(500 * time.Millisecond),
		kgo.WithHooks(it),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	}
	if it.isIncremental {
		options = append(options, kgo.ServerSideBalancer())
	}
	session, err := kgo.NewGroupTransactSession(options...)
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	ctx := context.Background()
	// Starting the producer now ends what an earlier instance left open, whose positions the consumer would wait for.
	if _, _, err := session.Client().ProducerID(ctx); err != nil {
		return err
	}
	for {
		transfers := session.PollFetches(ctx).Records()
		if len(transfers) == 0 {
			continue
		}
		if err := session.Begin(); err != nil {
			return err
		}
		failure := session.ProduceSync(ctx, entries(transfers)...).FirstErr()
		if failure != nil {
			fmt.Println("survived", failure)
		}
		it.pass("written")
		if _, err := session.End(ctx, failure == nil); err != nil {
			return err
		}
	}
}

func entries(transfers []*kgo.Record) (entries []*kgo.Record) {
	for _, transfer := range transfers {
		words := strings.Fields(string(transfer.Value))
		number, payer, payee, amount := words[0], words[1], words[2], words[3]
		entries = append(entries, kgo.KeyStringRecord(payer, number+" -"+amount), kgo.KeyStringRecord(payee, number+" "+amount))
	}
	return entries
}

// OnBrokerRead is the only place between sending the positions and committing, which End does in one call.
func (it instance) OnBrokerRead(_ kgo.BrokerMetadata, key int16, _ int, _, _ time.Duration, _ error) {
	if key == kmsg.TxnOffsetCommit.Int16() {
		it.pass("positioned")
	}
}

func (it instance) pass(trap string) {
	isSet := func() bool {
		_, err := os.Stat(filepath.Join(it.home, trap))
		return err == nil
	}
	if isSet() {
		fmt.Println("trapped")
	}
	for isSet() {
		time.Sleep(20 * time.Millisecond)
	}
}
