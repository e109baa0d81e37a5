//go:build linux

package main

import (
	"io"
	"math/rand/v2"
	"time"

	"github.com/ringlane/ringlane/transport"
)

const (
	// maxLanes is the most lanes that one connection waits for. Each comes back later than the last.
	maxLanes = 3
	// It looks for each so often, and so many times.
	lookEvery = 140 * time.Millisecond
	maxLooks  = 9
	// maxDropDelay bounds the time from the decision to drop a lane to the drop.
	maxDropDelay = 200 * time.Microsecond
)

// A dropper is the raw form of a connection, which can end its lane on request.
type dropper interface{ DropLane(orderly bool) bool }

// dropSoon ends the connection's lane, if it can do without one, in a race with
// whatever the caller does next. The channel is closed when that is done.
func (n *node) dropSoon(c *transport.Conn, orderly bool) <-chan struct{} {
	done := make(chan struct{})
	raw, _ := c.SyscallConn() // it does not fail
	time.AfterFunc(rand.N(maxDropDelay)>>rand.N(8), func() {
		if n.Drop && raw.(dropper).DropLane(orderly) {
			n.drops.Add(1)
		}
		close(done)
	})
	return done
}

// maybeDrop calls dropSoon once in so many times. A quarter of its drops are evictions.
func (n *node) maybeDrop(c *transport.Conn, oneIn int64) {
	if rand.N(oneIn) == 0 {
		n.dropSoon(c, rand.N(4) == 0)
	}
}

// A droppingWriter drops the lane at one write in so many.
type droppingWriter struct {
	node  *node
	conn  *transport.Conn
	oneIn int64
}

func (w droppingWriter) Write(p []byte) (int, error) {
	w.node.maybeDrop(w.conn, w.oneIn)
	return w.conn.Write(p)
}

// send writes size bytes in pieces, and then ends the stream. Unless lanes is 0,
// it divides them into that many parts, and gives each part a lane to lose.
func (n *node) send(c *transport.Conn, from io.Reader, size int64, piece []byte, lanes int) error {
	if lanes > 0 {
		// A dialer that has not asked for a lane at once is greeted with the first answer.
		sent, err := io.CopyN(c, from, min(size, 1))
		if size -= sent; err != nil {
			return err
		}
	}
	// The wrappers also hide ReadFrom, which would choose its own sizes.
	for ; lanes > 0 && awaitLane(c); lanes-- {
		part := size / int64(lanes)
		before := rand.N(part + 1)
		size -= part
		if _, err := io.CopyBuffer(struct{ io.Writer }{c}, io.LimitReader(from, before), piece); err != nil {
			return err
		}
		// An evicted lane returns only to a busy connection, so only the last is evicted.
		dropped := n.dropSoon(c, lanes == 1 && rand.N(2) == 0)
		if _, err := io.CopyBuffer(struct{ io.Writer }{c}, io.LimitReader(from, part-before), piece); err != nil {
			return err
		}
		if lanes > 1 {
			<-dropped
		}
	}
	if _, err := io.CopyBuffer(droppingWriter{n, c, 1 + size/int64(len(piece))}, io.LimitReader(from, size), piece); err != nil {
		return err
	}
	return c.CloseWrite()
}

// awaitLane reports whether the connection is open, and on a lane in time.
func awaitLane(c *transport.Conn) bool {
	for looks := 0; c.Link() == transport.LinkTCP; looks++ {
		if _, err := c.Write(nil); err != nil || looks == maxLooks {
			return false
		}
		time.Sleep(lookEvery)
	}
	return true
}
