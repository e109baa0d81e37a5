package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

const (
	// MaxMessageSize is the length of the longest message: 32 MiB.
	MaxMessageSize = wire.MaxMessage
	// MaxTopicLength is the length in bytes of the longest topic.
	MaxTopicLength = wire.MaxTopic
	// AllTopics subscribes to every topic. It is the only pattern.
	AllTopics = "*"
)

const (
	minDatagram   = 512
	safeDatagram  = 1232 // fits the least MTU of IPv6
	jumboDatagram = 8952 // fits an MTU of 9000
	maxDatagram   = 65507
	minMemory     = 64 << 10
	maxMemory     = 1<<31 - 1
)

// PublisherConfig holds a publisher's options. The zero value works.
type PublisherConfig struct {
	// Name tells subscribers that this publisher takes over from an earlier run
	// with the same name; see [Message.Restarted]. Publishers that run at the same
	// time need different names. Without one, a restart is known only by a reused
	// address and port.
	Name string
	// History is how many bytes of sent datagrams are kept for repairs, from
	// 64 KiB to under 2 GiB. Zero means 64 MiB.
	History int
	// Rate paces the publisher to this many bytes a second, headers included, by
	// making Publish wait. Zero means as fast as the connection takes them.
	Rate int
	// RepairRate bounds repairs, in bytes a second on top of Rate. One subscriber
	// address gets half of it at most. Zero means Rate, or 256 MiB without one.
	RepairRate int
	// DatagramSize is the size up to which messages are packed, and above which
	// they are split, from 512 to 65,507. Zero means what the path carries, up to
	// 8,952, or 1,232 on a connection that cannot tell.
	DatagramSize int
	// Heartbeat is the longest that an idle publisher stays silent. It must be well
	// under the subscribers' Timeout. Zero means 500 ms.
	Heartbeat time.Duration
	// Linger is how long Close must go without a request for repair before it
	// returns. It waits ten times that at most. Zero means 500 ms, and a negative
	// value means not to wait.
	Linger time.Duration
	// Packet configures the connection that Dial opens.
	Packet transport.PacketConfig
}

// SubscriberConfig holds a subscriber's options. The zero value works.
type SubscriberConfig struct {
	// Buffer bounds the memory that holds datagrams until Receive, from 64 KiB to
	// under 2 GiB. Half of it may wait for repairs and missing fragments, so it
	// should be four times the longest message. It is taken only as needed. Zero
	// means 128 MiB.
	Buffer int
	// MaxPublishers bounds the publishers that are followed at once. Zero means 1,024.
	MaxPublishers int
	// Timeout is how long a gap may go unrepaired, or a publisher unheard, before
	// it is reported as a loss. Zero means 10 s.
	Timeout time.Duration
	// Packet configures the connection that Listen opens.
	Packet transport.PacketConfig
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

// complete checks a copy of the configuration and fills in its defaults.
func (c PublisherConfig) complete(conn net.PacketConn, to peer) (PublisherConfig, error) {
	c.History = cmp.Or(c.History, 64<<20)
	c.RepairRate = cmp.Or(c.RepairRate, c.Rate, 256<<20)
	c.Heartbeat = cmp.Or(c.Heartbeat, 500*time.Millisecond)
	c.Linger = min(max(0, cmp.Or(c.Linger, 500*time.Millisecond)), 24*time.Hour)
	if c.History < minMemory || c.History > maxMemory {
		return c, invalid("History is %d bytes and must be from 64 KiB to under 2 GiB", c.History)
	}
	if c.Rate < 0 || c.RepairRate < 0 || c.Heartbeat < 0 {
		return c, invalid("Rate, RepairRate and Heartbeat must not be negative")
	}
	limit, usual := maxDatagram, safeDatagram
	if tc, ok := conn.(*transport.PacketConn); ok {
		path, err := tc.MaxPayload(to.ip)
		if err != nil {
			return c, fmt.Errorf("pubsub: %w", err)
		}
		limit, usual = min(limit, path), min(jumboDatagram, path)
	}
	// The history must hold what is waiting to be sent, with room to spare.
	limit = min(limit, c.History/8)
	if c.DatagramSize = cmp.Or(c.DatagramSize, min(usual, limit)); c.DatagramSize < minDatagram || c.DatagramSize > limit {
		return c, invalid("DatagramSize is %d and must be from %d to %d, which is what the path and an eighth of History allow",
			c.DatagramSize, minDatagram, limit)
	}
	return c, nil
}

func (c SubscriberConfig) complete() (SubscriberConfig, error) {
	c.Buffer = cmp.Or(c.Buffer, 128<<20)
	c.MaxPublishers = cmp.Or(c.MaxPublishers, 1024)
	c.Timeout = min(cmp.Or(c.Timeout, 10*time.Second), 365*24*time.Hour)
	if c.Buffer < minMemory || c.Buffer > maxMemory {
		return c, invalid("Buffer is %d bytes and must be from 64 KiB to under 2 GiB", c.Buffer)
	}
	if c.MaxPublishers < 0 || c.Timeout < 0 {
		return c, invalid("MaxPublishers and Timeout must not be negative")
	}
	return c, nil
}

// closeConn closes a connection that its user may have closed already.
func closeConn(c net.PacketConn) error {
	if err := c.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("pubsub: %w", err)
	}
	return nil
}
