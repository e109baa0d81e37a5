//go:build linux

package main

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/ringlane/ringlane/transport"
)

// A datagram begins with its sequence number. The server echoes it, or only counts it if that is 0.

const (
	// lossTick is how often a waiting client looks up. A datagram is lost on the second look.
	lossTick = 250 * time.Millisecond
	// attempts is how many datagrams in a row may be lost outside the timed part.
	attempts = 20
)

func datagramServer(v *service) error {
	c, err := v.listenPacket(v.ctx, v.address)
	if err != nil {
		return err
	}
	defer c.Close()
	v.ready <- c.LocalAddr().String()
	batch := make([]transport.Packet, batchSize)
	if v.Test == "dgram-latency" {
		batch = batch[:1]
	}
	for {
		n, err := c.BorrowBatch(batch)
		if err != nil {
			return err
		}
		var counted int64
		for _, p := range batch[:n] {
			if len(p.Data) != v.Size {
				continue
			}
			if binary.LittleEndian.Uint64(p.Data) == 0 {
				counted++
			} else if _, err := c.WriteToAddrPort(p.Data, p.Addr); err != nil {
				return err
			}
		}
		if counted > 0 {
			v.received.Add(counted)
		}
	}
}

// pinger is a client's datagram connection to the server.
type pinger struct {
	packetConn
	server   netip.AddrPort
	out, in  []byte
	sequence uint64
	lost     int64
}

// localAddress is the client's address on the way to the server's.
func (t *trial) localAddress(server netip.Addr) netip.AddrPort {
	if own := hostOf(t.server.LocalAddr()); !own.IsLoopback() {
		return netip.AddrPortFrom(own, 0)
	}
	return netip.AddrPortFrom(server, 0)
}

// withPinger runs f between checks of the payloads.
func (t *trial) withPinger(f func(*pinger) error) error {
	server, err := netip.ParseAddrPort(t.address)
	if err != nil {
		return err
	}
	c, err := t.listenPacket(t.ctx, t.localAddress(server.Addr()))
	if err != nil {
		return err
	}
	defer c.Close()
	p := &pinger{packetConn: c, server: server, out: payload(t.Size), in: make([]byte, t.Size)}
	if err := c.SetReadDeadline(time.Now().Add(lossTick)); err != nil {
		return err
	}
	if err := p.check(); errors.Is(err, errCorrupt) {
		return err
	} else if err != nil {
		return unavailable{err}
	}
	if err := t.warmUp(1, func(w *worker) error { return w.repeat(p.check) }); err != nil {
		return err
	}
	if err := f(p); err != nil {
		return err
	}
	return p.check()
}

// ping makes one round trip, or counts a loss. Setting a deadline for each would be measured with it.
func (p *pinger) ping() error {
	p.sequence++
	binary.LittleEndian.PutUint64(p.out, p.sequence)
	if _, err := p.WriteToAddrPort(p.out, p.server); err != nil {
		return err
	}
	for looks := 0; looks < 2; {
		n, _, err := p.ReadFromAddrPort(p.in)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			looks++
			err = p.SetReadDeadline(time.Now().Add(lossTick))
		}
		if err != nil || n == len(p.in) && binary.LittleEndian.Uint64(p.in) == p.sequence {
			return err
		}
	}
	p.lost++
	return nil
}

// check has a new payload echoed, and compares hashes.
func (p *pinger) check() error {
	fill(p.out, p.sequence)
	for range attempts {
		lost := p.lost
		if err := p.ping(); err != nil {
			return err
		}
		if p.lost == lost {
			return compare(p.out, p.in)
		}
	}
	return errors.New("no datagram comes back; is a firewall in the way?")
}

// datagramLatencyClient counts a lost datagram's wait among the round-trip times, as its user would.
func datagramLatencyClient(t *trial) error {
	return t.withPinger(func(p *pinger) error {
		p.lost = 0
		err := t.measure(1, func(w *worker) error { return t.timeEach(w, p.ping) })
		t.sample.Lost = float64(p.lost)
		t.sample.Ops -= t.sample.Lost
		return err
	})
}

func datagramRateClient(t *trial) error {
	return t.withPinger(func(p *pinger) error {
		batch, counted := make([]transport.Packet, batchSize), payload(t.Size)
		clear(counted[:8])
		for i := range batch {
			batch[i] = transport.Packet{Data: counted, Addr: p.server}
		}
		var server consumption
		err := t.measure(1, func(w *worker) (err error) {
			for ; w.ops == 0 || !w.stop.Load(); w.ops += batchSize {
				if _, err := p.WriteBatch(batch); err != nil {
					return err
				}
			}
			_, server, err = t.usage(opUsage)
			return err
		})
		if err != nil {
			return err
		}
		// What arrived in time gives the rate. What was still queued is neither that nor lost,
		// and has been counted once an echo comes back from behind it.
		sent := t.sample.Ops
		t.sample.Ops, t.sample.Bytes = float64(server.Received), float64(server.Received)*float64(t.Size)
		if err := p.check(); err != nil {
			return err
		}
		_, server, err = t.usage(opUsage)
		t.sample.Lost = max(sent-float64(server.Received), 0)
		return err
	})
}
