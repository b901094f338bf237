// Driver lets the cases use franz-go, sarama or kafka-go, whichever its argument names.
// harness/drivers.py describes what it reads and prints.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
)

// client is one library: a producer, a member of a group, and an admin client.
type client interface {
	// send returns at once, and calls settled when the library knows the outcome.
	send(topic, key, value string)
	// consume is a member of the group until ctx ends, and commits before it returns.
	consume(ctx context.Context, group, topic string) error

	createTopic(topic string, partitions int) error
	deleteTopic(topic string) error
	addPartitions(topic string, total int) error
	partitions(topic string) (int, error)
	setConfig(topic, name, value string) error
	config(topic, name string) (string, error)
	groups() ([]string, error)
	members(group string) (int, error)
	committed(group, topic string) (int64, error)
	deleteGroup(group string) error
	allowReading(principal, topic string) error
	readers(topic string) ([]string, error)
}

var (
	bootstrap = strings.Split(os.Getenv("BOOTSTRAP"), ",")
	user      = os.Getenv("SCRAM_USER")
	password  = os.Getenv("SCRAM_PASSWORD")
	secured   = user != ""
	careful   = os.Getenv("CAREFUL") != ""
	// A logger writes whole lines, from any goroutine.
	out = log.New(os.Stdout, "", 0)
)

func main() {
	libraries := map[string]func() client{"franz-go": newFranz, "sarama": newSarama, "kafka-go": newSegmentio}
	driver := driver{client: libraries[os.Args[1]]()}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		words := strings.Fields(lines.Text())
		if words[0] == "send" {
			driver.send(words[1], words[2], words[3])
		} else if answer, err := driver.obey(words[0], words[1:]); err != nil {
			out.Printf("error %q", err)
		} else {
			out.Println("ok", answer)
		}
	}
}

type driver struct {
	client
	leave func()
}

func (d *driver) obey(verb string, args []string) (any, error) {
	switch verb {
	case "join":
		d.join(args[0], args[1], args[2:])
		return "", nil
	case "leave":
		d.leave()
		return "", nil
	case "create-topic":
		return "", d.createTopic(args[0], must(strconv.Atoi(args[1])))
	case "delete-topic":
		return "", d.deleteTopic(args[0])
	case "add-partitions":
		return "", d.addPartitions(args[0], must(strconv.Atoi(args[1])))
	case "partitions":
		return d.partitions(args[0])
	case "set-config":
		return "", d.setConfig(args[0], args[1], args[2])
	case "config":
		return d.config(args[0], args[1])
	case "groups":
		return joined(d.groups())
	case "members":
		return d.members(args[0])
	case "committed":
		return d.committed(args[0], args[1])
	case "delete-group":
		return "", d.deleteGroup(args[0])
	case "allow-reading":
		return "", d.allowReading(args[0], args[1])
	case "readers":
		return joined(d.readers(args[0]))
	}
	panic("no such order: " + verb)
}

func (d *driver) join(group, topic string, terms []string) {
	member := d.client
	if len(terms) > 0 {
		member = member.(franz).on(terms, topic)
	}
	ctx, cancel := context.WithCancel(context.Background())
	left := make(chan struct{})
	go func() {
		defer close(left)
		if err := member.consume(ctx, group, topic); err != nil {
			out.Printf("fatal %q", err)
		}
	}()
	d.leave = func() {
		cancel()
		<-left
	}
}

func settled(value []byte, partition int32, offset int64, err error) {
	if err != nil {
		out.Printf("failed %s %q", value, err)
	} else {
		out.Printf("delivered %s %d %d", value, partition, offset)
	}
}

func read(value []byte, partition int32, offset int64) {
	if len(value) == 0 {
		value = []byte("NULL")
	}
	out.Printf("read %s %d %d", value, partition, offset)
}

func warn(err error) {
	out.Printf("warning %q", err)
}

func tlsConfig() *tls.Config {
	authorities := x509.NewCertPool()
	authorities.AppendCertsFromPEM(must(os.ReadFile(os.Getenv("AUTHORITY"))))
	return &tls.Config{RootCAs: authorities}
}

func joined(words []string, err error) (string, error) {
	return strings.Join(words, " "), err
}

func missing(what string) error {
	return fmt.Errorf("the answer lacks %s", what)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
