package pubsub_test

import (
	"bytes"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// network is an in-process datagram network whose faults follow from a seed. Each
// receiver suffers its own, in both directions.
type network struct {
	loss, reorder, duplicate float64
	seed                     uint64

	mu                             sync.Mutex
	nodes                          []*node
	drop                           func(d wire.Datagram) bool // aimed loss, for every receiver
	dropped, reordered, duplicated int
}

// name is an address. Every member receives what is sent to group.
type name string

const group = name("group")

func (name) Network() string  { return "test" }
func (n name) String() string { return string(n) }

type letter struct {
	data []byte
	from name
	late int // datagrams that will still overtake this one
}

// node is a net.PacketConn on a network. Its writes never wait, and pubsub sets
// no read deadline, so deadlines have nothing to do.
type node struct {
	net     *network
	name    name
	member  bool
	random  *rand.Rand
	delayed []letter
	inbox   chan letter
	closed  chan struct{}
	close   sync.Once
}

func (n *network) node(addr name, member bool) *node {
	n.mu.Lock()
	defer n.mu.Unlock()
	c := &node{
		net: n, name: addr, member: member, random: rand.New(rand.NewPCG(n.seed, uint64(len(n.nodes)))),
		inbox: make(chan letter, 1<<15), closed: make(chan struct{}),
	}
	n.nodes = append(n.nodes, c)
	return c
}

func (n *network) setDrop(drop func(wire.Datagram) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.drop = drop
}

func (n *network) faults() (dropped, reordered, duplicated int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.dropped, n.reordered, n.duplicated
}

func (c *node) WriteTo(b []byte, to net.Addr) (int, error) {
	select {
	case <-c.closed:
		return 0, net.ErrClosed
	default:
	}
	n := c.net
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.drop != nil {
		if d, err := wire.Parse(b); err == nil && n.drop(d) {
			n.dropped++
			return len(b), nil
		}
	}
	l := letter{data: bytes.Clone(b), from: c.name}
	for _, other := range n.nodes {
		if to == other.name || to == group && other.member {
			other.carry(l)
		}
	}
	return len(b), nil
}

func (c *node) carry(l letter) {
	n := c.net
	switch chance := c.random.Float64(); {
	case chance < n.loss:
		n.dropped++
	case chance < n.loss+n.reorder:
		n.reordered++
		l.late = 1 + c.random.IntN(8)
		c.delayed = append(c.delayed, l)
	case chance < n.loss+n.reorder+n.duplicate:
		n.duplicated++
		c.arrive(l)
		fallthrough
	default:
		c.arrive(l)
	}
	still := c.delayed[:0]
	for _, d := range c.delayed {
		if d.late--; d.late < 0 {
			c.arrive(d)
		} else {
			still = append(still, d)
		}
	}
	c.delayed = still
}

func (c *node) arrive(l letter) {
	select {
	case c.inbox <- l:
	default:
	}
}

func (c *node) ReadFrom(b []byte) (int, net.Addr, error) {
	select {
	case l := <-c.inbox:
		return copy(b, l.data), l.from, nil
	case <-c.closed:
		return 0, nil, net.ErrClosed
	}
}

func (c *node) Close() error {
	c.close.Do(func() { close(c.closed) })
	return nil
}

func (c *node) LocalAddr() net.Addr            { return c.name }
func (*node) SetDeadline(time.Time) error      { return nil }
func (*node) SetReadDeadline(time.Time) error  { return nil }
func (*node) SetWriteDeadline(time.Time) error { return nil }
