//go:build linux

// Package ud is the datagram link over RDMA unreliable-datagram queue pairs.
//
// UD addresses queue pairs, where callers use IP addresses and ports. Three things
// bridge that: a listener in the connection manager's UDP port space tells others
// our queue pair (SIDR); the immediate data of each datagram carries both ports;
// and a table of peers remembers what look-ups and arrivals have shown.
//
// A queue pair lives on one port of one device. So a Link (link.go) has an
// attachment (attachment.go) for each port that it uses, and replaces one whose
// device or address goes away (follow.go). A write chooses an attachment, finds the
// peer (route.go) and posts (send.go). A read takes from every attachment (receive.go).
//
// Buffers are Go memory, so that a lent slice stays valid whatever is closed.
package ud

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/wait"
	"github.com/ringlane/ringlane/transport/internal/datagram"
)

// Config holds the options of transport.PacketConfig that apply to UD, with
// defaults filled in.
type Config struct {
	Interface               *net.Interface
	HopLimit                int
	ReadBuffer, WriteBuffer int
	NoPorts                 bool
	TrafficClass            uint8 // 0 leaves the path's
	ResolveTimeout          time.Duration
	PeerLifetime            time.Duration
	MaxPeers                int
}

// Link is a local address and port on RDMA devices. It implements datagram.Link.
type Link struct {
	cfg      Config
	born     time.Time
	counters datagram.Counters
	channel  *cm.Channel
	want     netip.Addr     // the address that the caller asked for; a wildcard for a group's member
	group    netip.AddrPort // that the link receives, if any
	local    netip.AddrPort // as first bound

	life       context.Context // ends, with the cause, at Close or when the link fails
	end        context.CancelCauseFunc
	background sync.WaitGroup // follow, and answers that wait for an attachment
	shutDown   func() error

	attached atomic.Pointer[attachments]
	changed  chan struct{} // wakes follow
	stale    atomic.Bool   // the listener must be made anew
	mu       sync.Mutex    // held to change attached, and guards listener
	listener *cm.ID
	standIn  atomic.Pointer[standIn] // set under mu

	readDeadline, writeDeadline deadline

	reading  sync.Mutex // held by a reader throughout; guards the next two
	waiter   wait.Waiter
	next     int // the attachment to read first
	policy   *wait.Policy
	arrivals chan struct{}

	reserved   []byte // the caller serialises Reserve and Commit
	reservedOn *attachment
}

// Listen opens a link on a local address.
func Listen(ctx context.Context, local netip.AddrPort, cfg Config) (*Link, error) {
	return open(ctx, local, netip.AddrPort{}, cfg)
}

// ListenMulticast opens a link that is a member of group. Its own port is an
// ephemeral one, so that members on one host can be told apart and answered.
func ListenMulticast(ctx context.Context, group netip.AddrPort, cfg Config) (*Link, error) {
	local := netip.IPv6Unspecified()
	if group.Addr().Is4() {
		local = netip.IPv4Unspecified()
	}
	return open(ctx, netip.AddrPortFrom(local, 0), group, cfg)
}

func open(ctx context.Context, local, group netip.AddrPort, cfg Config) (_ *Link, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	l := &Link{
		cfg: cfg, born: time.Now(), want: local.Addr(), local: local, group: group,
		changed: make(chan struct{}, 1), arrivals: make(chan struct{}, 1),
	}
	l.attached.Store(new(attachments))
	if l.policy, err = wait.NewPolicy(wait.Adaptive, wait.Cores{}); err != nil {
		return nil, err
	}
	l.waiter = l.policy.Waiter(arrival{l})
	if l.channel, err = cm.Open(); err != nil {
		l.policy.Close()
		return nil, err
	}
	l.life, l.end = context.WithCancelCause(context.Background())
	l.shutDown = sync.OnceValue(l.release)
	if err := l.start(ctx); err != nil {
		_ = l.Close() // the first error says more
		return nil, err
	}
	l.background.Go(l.follow)
	context.AfterFunc(l.life, func() { _ = l.shutDown() })
	return l, nil
}

func (l *Link) newID(h cm.Handler) (*cm.ID, error) {
	return l.channel.NewID(cm.Config{PortSpace: cm.PortSpaceUDP, Handler: h})
}

func (l *Link) age() time.Duration { return time.Since(l.born) }

// LocalAddr returns the address that peers can look up.
func (l *Link) LocalAddr() netip.AddrPort { return l.local }

// Counters returns the link's counters.
func (l *Link) Counters() *datagram.Counters { return &l.counters }

// SetReadDeadline bounds reads.
func (l *Link) SetReadDeadline(t time.Time) error {
	l.readDeadline.set(t)
	return context.Cause(l.life)
}

// SetWriteDeadline bounds writes.
func (l *Link) SetWriteDeadline(t time.Time) error {
	l.writeDeadline.set(t)
	return context.Cause(l.life)
}

// Close waits for posted sends, and releases everything.
func (l *Link) Close() error {
	l.end(net.ErrClosed)
	return l.shutDown()
}

func (l *Link) release() error {
	l.reading.Lock()
	defer l.reading.Unlock()
	l.readDeadline.set(time.Time{})
	l.writeDeadline.set(time.Time{})
	l.mu.Lock() // whoever takes it from now on sees the end, and makes nothing
	var errs []error
	for _, a := range l.attached.Load().all {
		errs = append(errs, a.close())
	}
	if s := l.standIn.Load(); s != nil {
		errs = append(errs, s.socket.Close())
	}
	l.mu.Unlock()
	errs = append(errs, l.channel.Close())
	l.background.Wait()
	l.policy.Close()
	return errors.Join(errs...)
}

// Read receives one datagram into b.
func (l *Link) Read(b []byte) (datagram.Packet, error) {
	ps := [1]datagram.Packet{{Data: b}}
	_, err := l.read(ps[:], false)
	return ps[0], err
}

// ReadMsg is Read. There are no control messages.
func (l *Link) ReadMsg(b, _ []byte) (p datagram.Packet, oobn, flags int, err error) {
	if p, err = l.Read(b); p.Truncated {
		flags = syscall.MSG_TRUNC
	}
	return p, 0, flags, err
}

// ReadBatch copies datagrams out of their slots.
func (l *Link) ReadBatch(ps []datagram.Packet) (int, error) { return l.read(ps, false) }

// BorrowBatch lends the slots themselves.
func (l *Link) BorrowBatch(ps []datagram.Packet) (int, error) { return l.read(ps, true) }

// arrival is the condition that a reader polls before it sleeps.
type arrival struct{ *Link }

func (l arrival) Ready() bool {
	for _, a := range l.attached.Load().all {
		if a.hasArrivals() {
			return true
		}
	}
	return l.readDeadline.check(l.life) != nil
}

// read waits also while the link has no attachment, as a UDP socket does while its interface is gone.
func (l *Link) read(ps []datagram.Packet, lend bool) (int, error) {
	l.reading.Lock()
	defer l.reading.Unlock()
	for armed := false; ; {
		if err := l.readDeadline.check(l.life); err != nil {
			return 0, err
		}
		all := l.attached.Load().all
		for range all {
			l.next = (l.next + 1) % len(all)
			if n := all[l.next].receive(ps, lend); n > 0 {
				return n, nil
			}
		}
		switch {
		case armed: // and the loop above has looked again since
			armed = false
			if err := l.readDeadline.await(l.life, l.arrivals); err != nil {
				return 0, err
			}
		case !l.waiter.Wait():
			armed = true
			for _, a := range all {
				a.failOn(a.rx.cq.Arm())
			}
		}
	}
}

// via calls send with the attachment that leads to a destination.
func (l *Link) via(to netip.AddrPort, send func(*attachment) error) error {
	if err := l.writeDeadline.check(l.life); err != nil {
		return err
	}
	a, err := l.attached.Load().choose(to)
	if err != nil {
		return err
	}
	if err = send(a); err == nil || !l.spansPorts() {
		return err
	}
	if other, ok := errors.AsType[*otherPortError](err); ok {
		if a, err = l.attachAt(other.source); err == nil {
			err = send(a)
		}
	}
	return err
}

// Write sends one datagram.
func (l *Link) Write(b []byte, to netip.AddrPort) error {
	return l.via(to, func(a *attachment) error { return a.writeOne(b, to, false) })
}

// WriteBatch sends each run of datagrams that share an attachment together.
func (l *Link) WriteBatch(ps []datagram.Packet) (sent int, err error) {
	for sent < len(ps) && err == nil {
		err = l.via(datagram.Unmap(ps[sent].Addr), func(a *attachment) error {
			n, err := a.writeBatch(l.attached.Load().run(a, ps[sent:]))
			sent += n
			if n > 0 && errors.Is(err, errOtherPort) {
				return nil // that datagram starts the next round
			}
			return err
		})
	}
	return sent, err
}

// Reserve lends a slot of the first attachment.
func (l *Link) Reserve(n int) (_ []byte, err error) {
	if n > largestMTU {
		return nil, datagram.TooLong(n, largestMTU)
	}
	if l.reservedOn, err = l.attached.Load().choose(netip.AddrPort{}); err == nil {
		l.reserved, err = l.reservedOn.reserve()
	}
	if err != nil {
		return nil, err
	}
	return l.reserved[:n:n], nil
}

// Commit sends the first n reserved bytes. They are copied if they leave by another attachment.
func (l *Link) Commit(n int, to netip.AddrPort) error {
	return l.via(to, func(a *attachment) error { return a.writeOne(l.reserved[:n], to, a == l.reservedOn) })
}

// MaxPayload returns the least MTU on the way, as far as it is known.
func (l *Link) MaxPayload(to netip.AddrPort) (limit int, err error) {
	err = l.via(to, func(a *attachment) error {
		r, err := a.route(to, true)
		r.handle.release()
		limit = r.limit
		return err
	})
	return limit, err
}
