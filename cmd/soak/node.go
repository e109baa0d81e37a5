//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/ringlane/ringlane/transport"
)

const (
	// maxExchange is several laps of the largest default ring.
	maxExchange = 4 << 20
	maxPiece    = 64 << 10
	// patience is how long an exchange may take before it counts as stalled.
	patience = 2 * time.Minute
)

var errMismatch = errors.New("wrong bytes")

// A node is one process's server and clients. The server sends back all that it receives, and
// then the hash of it.
type node struct {
	options
	listener net.Listener
	fail     func(error)
	serving  sync.WaitGroup
	clients  atomic.Uint64 // started so far

	completed, abandoned, cut, kills, drops, checked atomic.Int64
}

// transport returns the options of a connection that may move between the link and TCP, or of one
// that has the link for life, so that it cannot fall back unnoticed.
func (o options) transport(mayMove bool) transport.Options {
	if mayMove {
		return transport.Options{Links: []transport.Link{o.Link, transport.LinkTCP}}
	}
	return transport.Options{Links: []transport.Link{o.Link}}
}

func newNode(o options, fail func(error)) (*node, error) {
	config := transport.ListenConfig{Options: o.transport(o.Drop)}
	listener, err := config.Listen(context.Background(), "tcp", netip.AddrPortFrom(o.Host, 0).String())
	if err != nil {
		return nil, err
	}
	n := &node{options: o, listener: listener, fail: fail}
	n.serving.Go(n.serve)
	return n, nil
}

func (n *node) address() string { return n.listener.Addr().String() }

// close returns once the node's clients have gone.
func (n *node) close() {
	_ = n.listener.Close()
	n.serving.Wait()
}

func (n *node) serve() {
	for {
		accepted, err := n.listener.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				n.fail(err)
			}
			return
		}
		n.serving.Go(func() {
			c := accepted.(*transport.Conn)
			defer c.Close()
			defer n.maybeDrop(c, 2)
			_ = c.SetDeadline(time.Now().Add(patience)) // fails only after Close
			hash := xxhash.New()
			// Clients die and walk away, so of the errors only a stall is news.
			if _, err := io.Copy(io.MultiWriter(hash, droppingWriter{n, c, 16}), c); err == nil {
				_, _ = c.Write(hash.Sum(nil))
			} else if errors.Is(err, os.ErrDeadlineExceeded) {
				n.fail(fmt.Errorf("a server stalled: %w", err))
			}
		})
	}
}

// drive runs exchanges with a server until ctx ends. Once the server has been killed, they may fail.
func (n *node) drive(ctx context.Context, address string, killed func() bool) {
	var clients sync.WaitGroup
	for range n.Clients {
		random := rand.New(rand.NewPCG(n.Seed, n.clients.Add(1)))
		clients.Go(func() {
			for ctx.Err() == nil {
				err := n.exchange(address, random)
				switch {
				case err == nil:
					continue
				case killed() && !errors.Is(err, errMismatch) && !errors.Is(err, os.ErrDeadlineExceeded):
					n.cut.Add(1)
				default:
					n.fail(err)
				}
				return
			}
		})
	}
	clients.Wait()
}

// exchange sends random bytes on a new connection, and checks what comes back.
func (n *node) exchange(address string, random *rand.Rand) error {
	mayMove := n.Drop && random.IntN(16) != 0
	c, err := (&transport.Dialer{Options: n.transport(mayMove)}).DialTCP(context.Background(), "tcp", netip.AddrPort{}, netip.MustParseAddrPort(address))
	if err != nil {
		return err
	}
	var sending sync.WaitGroup
	defer sending.Wait()
	defer c.Close()
	defer n.maybeDrop(c, 2)
	_ = c.SetDeadline(time.Now().Add(patience)) // fails only after Close

	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], random.Uint64())
	size := random.Int64N(maxExchange >> random.IntN(16))
	lanes := 0
	if mayMove && random.IntN(16) != 0 {
		lanes, size = 1+random.IntN(maxLanes), size/16
	}
	piece := make([]byte, max(1+random.IntN(maxPiece>>random.IntN(12)), int(size>>10)))
	sending.Go(func() { _ = n.send(c, rand.NewChaCha8(seed), size, piece, lanes) }) // a failure is the reader's too

	hash := xxhash.New()
	sent := io.TeeReader(rand.NewChaCha8(seed), hash)
	if random.IntN(8) == 0 {
		n.abandoned.Add(1)
		return n.compare(c, sent, size/2)
	}
	if err := n.compare(c, sent, size); err != nil {
		return err
	}
	if err := n.compare(c, bytes.NewReader(hash.Sum(nil)), int64(hash.Size())); err != nil {
		return fmt.Errorf("the hash after %d bytes: %w", size, err)
	}
	switch _, err := c.Peek(1); {
	case err == nil:
		return fmt.Errorf("%w after the hash", errMismatch)
	case err != io.EOF:
		return err
	}
	n.completed.Add(1)
	return nil
}

// compare checks the next size bytes in place.
func (n *node) compare(c *transport.Conn, want io.Reader, size int64) error {
	buffer := make([]byte, min(size, 16<<10))
	for at := int64(0); at < size; {
		got, err := c.Peek(int(min(size-at, int64(len(buffer)))))
		_, _ = io.ReadFull(want, buffer[:len(got)]) // it has at least size bytes
		same := bytes.Equal(got, buffer[:len(got)])
		_, _ = c.Discard(len(got)) // peeked bytes can always be discarded
		if !same {
			err = errMismatch
		}
		if err != nil {
			return fmt.Errorf("%v at byte %d of %d: %w", c.RemoteAddr(), at, size, err)
		}
		at += int64(len(got))
		n.checked.Add(int64(len(got)))
	}
	return nil
}
