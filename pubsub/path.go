package pubsub

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
	"github.com/ringlane/ringlane/transport"
)

// This file writes a sender's datagrams, and follows changes in the path's MTU.

const (
	minDatagram    = 512
	safeUDDatagram = 1024 // fits RoCE on 1500-byte Ethernet
	safeDatagram   = 1232 // fits the least MTU of IPv6
	jumboDatagram  = 8952 // fits an MTU of 9000
	maxDatagram    = 65507

	// lookupTimeout bounds a write that may wait for its subscriber to answer a look-up.
	lookupTimeout = 250 * time.Millisecond
	// After the path has shrunk, its limit is read again this often. If the connection
	// cannot tell, the full size is simply tried again, but more rarely.
	probeEvery = time.Second
	retryEvery = 30 * time.Second
)

// target is a destination of datagrams.
type target struct {
	peer
	// absent is set when a look-up on "ud" has timed out. New messages then stay in the
	// history, to be repaired later, so that Publish is delayed only once.
	absent atomic.Bool
}

type path struct {
	group   *target // where everything goes; nil if each subscriber is sent its own copy
	looksUp bool    // writes go to unicast addresses on "ud"
	size    atomic.Int32

	mu       sync.Mutex
	narrow   peer // the destination that size was last lowered for
	narrowAt time.Duration
}

// datagramSize returns the size of new datagrams: DatagramSize, or less while the path is narrower.
func (p *path) datagramSize() int { return int(p.size.Load()) }

// choosePath sets the destination, and checks DatagramSize or chooses it.
func (p *sender) choosePath(to net.Addr) error {
	limit, usual := maxDatagram, safeDatagram
	if p.conn.isUD() {
		usual, p.path.looksUp = safeUDDatagram, true
	}
	if to != nil {
		p.path.group = &target{peer: p.conn.peerOf(to)}
		p.path.looksUp = p.path.looksUp && !p.path.group.ip.Addr().IsMulticast()
		// Some sandboxes cannot tell a route's MTU, and the first write shows whether
		// there is a route. On "ud" that write would only repeat a slow look-up.
		if size, err := p.conn.maxPayload(p.path.group.peer); err == nil {
			limit, usual = min(limit, size), min(jumboDatagram, size)
		} else if p.conn.isUD() {
			return fmt.Errorf("pubsub: %w", err)
		}
	}
	// The history must hold what is waiting to be sent, with room to spare.
	limit = min(limit, p.cfg.History/8)
	size := cmp.Or(p.cfg.DatagramSize, min(usual, limit))
	if size < minDatagram || size > limit {
		return invalid("DatagramSize is %d and must be from %d to %d, which is what the path and an eighth of History allow",
			size, minDatagram, limit)
	}
	p.cfg.DatagramSize = size
	p.path.size.Store(int32(size))
	return nil
}

// appendTargets appends where the stream is to be sent. The caller holds p.mu.
func (p *sender) appendTargets(targets []*target) []*target {
	if p.path.group != nil {
		return append(targets, p.path.group)
	}
	for _, r := range p.remotes {
		if r.present {
			targets = append(targets, r.target)
		}
	}
	return targets
}

var errAbsent = fmt.Errorf("the subscriber does not answer: %w", os.ErrDeadlineExceeded)

// transmit writes datagrams to each target, and returns how many of those failed and the
// last error. Fresh datagrams hold new messages. The caller does not hold p.mu.
func (p *sender) transmit(batch []transport.Packet, targets []*target, fresh bool) (failures uint64, last error) {
	for _, t := range targets {
		// Heartbeats find out when an only subscriber is back. One of many says so itself.
		err := errAbsent
		if !t.absent.Load() || !fresh && p.path.group != nil {
			err = p.write(batch, t.peer)
			if p.path.looksUp && (err == nil || errors.Is(err, os.ErrDeadlineExceeded)) {
				t.absent.Store(err != nil)
			}
		}
		if err != nil {
			failures, last = failures+1, err
		}
	}
	return failures, last
}

// noteFailures records what transmit returned. The caller holds p.mu.
func (p *sender) noteFailures(failures uint64, err error) {
	if failures == 0 {
		return
	}
	p.stats.SendErrors += failures
	if errors.Is(err, net.ErrClosed) {
		p.fail(err)
	}
	// One subscriber of many that cannot be reached is no failure of the publisher.
	if p.sendErr == nil && p.path.group != nil {
		p.sendErr = fmt.Errorf("pubsub: %w", err)
	}
}

// write sends datagrams to one peer. Those that the path no longer carries go in parts.
func (p *sender) write(batch []transport.Packet, to peer) error {
	p.boundWrite()
	for {
		n, err := p.conn.writeBatch(batch, to)
		if !errors.Is(err, syscall.EMSGSIZE) || len(batch[n].Data) <= minDatagram {
			return err
		}
		p.shrink(to, len(batch[n].Data))
		d, b := wire.View(batch[n].Data), make([]byte, 0, minDatagram)
		for i := range d.Parts() {
			if err := p.conn.write(wire.Seal(d.AppendPart(b, i)), to); err != nil {
				return err
			}
		}
		batch = batch[n+1:]
	}
}

// boundWrite keeps the next write from waiting long for a subscriber.
func (p *sender) boundWrite() {
	if p.path.looksUp {
		_ = p.conn.SetWriteDeadline(time.Now().Add(lookupTimeout)) // fails only if the write does too
	}
}

// shrink lowers the size of new datagrams after one of the given size was refused.
func (p *sender) shrink(to peer, refused int) {
	p.path.mu.Lock()
	defer p.path.mu.Unlock()
	if refused > p.path.datagramSize() {
		return
	}
	size, err := p.conn.maxPayload(to)
	if err != nil || size >= refused {
		size = refused / 2
	}
	p.path.size.Store(int32(max(size, minDatagram)))
	p.path.narrow, p.path.narrowAt = to, p.age()
}

// regrow undoes shrink when the path allows it. The caller does not hold p.mu.
func (p *sender) regrow() {
	p.path.mu.Lock()
	defer p.path.mu.Unlock()
	now := p.age()
	if p.path.datagramSize() == p.cfg.DatagramSize || now-p.path.narrowAt < probeEvery {
		return
	}
	p.boundWrite()
	size, err := p.conn.maxPayload(p.path.narrow)
	if err != nil {
		if size = p.cfg.DatagramSize; now-p.path.narrowAt < retryEvery {
			return
		}
	}
	p.path.size.Store(int32(min(max(size, minDatagram), p.cfg.DatagramSize)))
	p.path.narrowAt = now
}
