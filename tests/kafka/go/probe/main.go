// Command probe prints what franz-go makes of a broker.
//
//	probe BOOTSTRAP release|resume TOPIC GROUP
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

func main() {
	what, topic, group := os.Args[2], os.Args[3], os.Args[4]
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	switch what {
	case "release":
		listed, err := kmsg.NewPtrApiVersionsRequest().RequestWith(ctx, connect())
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(kversion.FromApiVersionsResponse(listed).VersionGuess())
	case "resume":
		poll(ctx, kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group))
	default:
		log.Fatalf("there is no probe %q", what)
	}
}

func connect(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(strings.Split(os.Args[1], ",")...))...)
	if err != nil {
		log.Fatal(err)
	}
	return client
}

// poll prints the first error, or the offset of the first record.
func poll(ctx context.Context, options ...kgo.Opt) {
	fetches := connect(options...).PollRecords(ctx, 1)
	if err := fetches.Err(); err != nil {
		fmt.Println(err)
	} else {
		fmt.Println("offset", fetches.Records()[0].Offset)
	}
}
