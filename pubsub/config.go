package pubsub

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/topics"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

const (
	// MaxMessageSize is the length of the longest message: 32 MiB.
	MaxMessageSize = wire.MaxMessage
	// MaxTopicLength is the length in bytes of the longest topic.
	MaxTopicLength = wire.MaxTopic
	// AllTopics subscribes to every topic when it is passed as a topic, for example
	// to [Subscriber.Subscribe]. As a pattern, "*" matches only one token.
	AllTopics = topics.All
)

const (
	minMemory = 64 << 10
	maxMemory = 1<<31 - 1
	// forever caps durations, so that sums of them do not overflow.
	forever = 365 * 24 * time.Hour
)

// PublisherConfig holds a publisher's options. The zero value works.
type PublisherConfig struct {
	// Name tells subscribers that this publisher takes over from an earlier run
	// with the same name; see [Message.Restarted]. Publishers that run at the same
	// time need different names. Without a name, subscribers recognise a restart
	// only if the new run has the same IP address and port.
	Name string
	// History is how many bytes of published messages, with their headers, are kept
	// for subscribers that have missed them. On "shm" it is the size of the log, and
	// so also limits the length of a message. It must be at least 64 KiB and less
	// than 2 GiB. Zero means 64 MiB.
	History int
	// Rate limits the publisher to this many bytes a second, headers included, by
	// making Publish wait. Zero means no limit.
	Rate int
	// RepairRate limits the datagrams that are sent again, in bytes a second, in
	// addition to Rate. One subscriber address gets at most half of it, and can
	// catch up only if that half exceeds the rate of new messages. Zero means four
	// times Rate, or 256 MiB if Rate is zero. It has no effect on "shm".
	RepairRate int
	// DatagramSize is the size up to which messages are packed into one datagram,
	// and above which they are split, from 512 to 65,507. Zero means what the path
	// carries, up to 8,952. If that is not known, as with [Bind], zero means 1,232,
	// or 1,024 on "ud". While the path carries less, the publisher sends smaller
	// datagrams. It has no effect on "shm".
	DatagramSize int
	// Heartbeat is the longest time for which an idle publisher gives no sign of
	// life. It must be well under the subscribers' Timeout. Zero means 500 ms.
	Heartbeat time.Duration
	// Linger is how long Close goes on repairing after the last request for a
	// repair. Close lingers for at most ten times that in all. Zero means 500 ms,
	// and a negative value means not to linger. It has no effect on "shm", where
	// subscribers can read the log after the publisher has gone.
	Linger time.Duration
	// Packet configures the datagram connection that Dial or Bind opens.
	Packet transport.PacketConfig

	// MaxStall makes Publish wait, instead of discarding history that a lossless
	// subscriber still needs. If the publisher has waited this long for a subscriber
	// that has made no progress, it drops that subscriber and goes on. The subscriber
	// then gets a [LossError] with the cause [Dropped], and is waited for again once
	// it has resumed reading. Zero means never to wait for a subscriber.
	MaxStall time.Duration
	// OnDrop, if not nil, is called in a goroutine of its own for each subscriber
	// that is dropped. [PublisherStats.Dropped] counts them too.
	OnDrop func(SubscriberInfo)
}

// SubscriberConfig holds a subscriber's options. The zero value works.
type SubscriberConfig struct {
	// Buffer limits the memory that holds messages until Receive returns them. While
	// it is full, messages wait in their publisher's history. It must be at least
	// 64 KiB and less than 2 GiB, and should be at least twice the longest message:
	// one that does not fit is reported as lost. Memory is taken only as needed.
	// Zero means 128 MiB. It has no effect on "shm", where messages wait in the log.
	Buffer int
	// MaxPublishers limits the publishers that are followed at once. Zero means 1,024.
	MaxPublishers int
	// Timeout is how long a gap may go unrepaired, or a publisher may be silent,
	// before Receive reports a loss. Zero means 10 s.
	Timeout time.Duration
	// Packet configures the datagram connection that Listen or Connect opens.
	Packet transport.PacketConfig

	// Lossless asks publishers to wait for this subscriber when it falls behind.
	// Only those with a [PublisherConfig.MaxStall] do; with the others it makes no
	// difference.
	Lossless bool
	// Replay starts the stream of each publisher that is already running at the
	// oldest message in its history, instead of at the next one to be published.
	Replay bool
}

var errClosed = fmt.Errorf("pubsub: %w", net.ErrClosed)

func invalid(format string, args ...any) error {
	return fmt.Errorf("pubsub: %w: %s", syscall.EINVAL, fmt.Sprintf(format, args...))
}

func checkTopic(topic string) error {
	if topic == "" || len(topic) > MaxTopicLength {
		return invalid("a topic has 1 to %d bytes, not %d", MaxTopicLength, len(topic))
	}
	return nil
}

// complete checks a copy of the configuration and fills in its defaults, but for
// DatagramSize, which depends on the connection.
func (c PublisherConfig) complete() (PublisherConfig, error) {
	c.History = cmp.Or(c.History, 64<<20)
	c.RepairRate = cmp.Or(c.RepairRate, 4*min(c.Rate, math.MaxInt/4), 256<<20)
	c.Heartbeat = cmp.Or(c.Heartbeat, 500*time.Millisecond)
	c.Linger = min(max(0, cmp.Or(c.Linger, 500*time.Millisecond)), 24*time.Hour)
	c.MaxStall = min(c.MaxStall, forever)
	if c.History < minMemory || c.History > maxMemory {
		return c, invalid("History is %d bytes and must be from 64 KiB to under 2 GiB", c.History)
	}
	if c.Rate < 0 || c.RepairRate < 0 || c.Heartbeat < 0 || c.MaxStall < 0 {
		return c, invalid("Rate, RepairRate, Heartbeat and MaxStall must not be negative")
	}
	return c, nil
}

func (c SubscriberConfig) complete() (SubscriberConfig, error) {
	c.Buffer = cmp.Or(c.Buffer, 128<<20)
	c.MaxPublishers = cmp.Or(c.MaxPublishers, 1024)
	c.Timeout = min(cmp.Or(c.Timeout, 10*time.Second), forever)
	if c.Buffer < minMemory || c.Buffer > maxMemory {
		return c, invalid("Buffer is %d bytes and must be from 64 KiB to under 2 GiB", c.Buffer)
	}
	if c.MaxPublishers < 0 || c.Timeout < 0 {
		return c, invalid("MaxPublishers and Timeout must not be negative")
	}
	return c, nil
}
