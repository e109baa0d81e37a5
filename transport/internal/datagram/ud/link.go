//go:build linux

// Package ud is the datagram link over an RDMA unreliable-datagram queue pair.
//
// UD addresses queue pairs, where callers use IP addresses and ports. Three things
// bridge that: a listener in the connection manager's UDP port space tells others
// our queue pair (SIDR); the immediate data of each datagram carries both ports;
// and a table of peers remembers what look-ups and arrivals have shown.
//
// Buffers are Go memory, so that a lent slice stays valid whatever is closed.
package ud

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/verbs"
)

// largestMTU sizes every buffer, whatever the port's MTU is now: on Linux 6.1 a
// datagram longer than its receive buffer fails the queue pair.
const largestMTU = 4096

// Config holds the options of transport.PacketConfig that apply to UD, with
// defaults filled in.
type Config struct {
	Interface               *net.Interface
	HopLimit                int
	ReadBuffer, WriteBuffer int
	NoPorts                 bool
	ResolveTimeout          time.Duration
	PeerLifetime            time.Duration
	MaxPeers                int
}

// Link is a UD queue pair with an address. It implements datagram.Link.
//
// Locks are taken in this order: a queue's turn, rx.mu, tx.mu, peers.mu.
type Link struct {
	cfg      Config
	born     time.Time
	counters datagram.Counters

	channel *cm.Channel
	member  *cm.ID // ties the link to its device and joins groups, which a listener cannot
	device  *verbs.Context
	port    uint8
	roce    bool
	pd      *verbs.PD
	qp      *verbs.QP
	ready   verbs.QPAttr // what brings the queue pair back from a reset
	objects []io.Closer  // in the order they were made

	local netip.AddrPort // as bound; the address may be a wildcard
	self  netip.AddrPort // the same with the member's address
	zone  string         // of link-local peers
	group membership

	rx    receiver
	tx    sender
	peers peers

	life     context.Context // ends, with the cause, at Close or when the link fails
	end      context.CancelCauseFunc
	lookups  sync.WaitGroup
	waker    sync.WaitGroup
	shutDown func() error
}

// membership is the group that a link receives, if any.
type membership struct {
	addr        netip.AddrPort
	handle      *handle
	gid, source verbs.GID // the group's, and the one that we send to it from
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
	l := &Link{cfg: cfg, born: time.Now()}
	l.life, l.end = context.WithCancelCause(context.Background())
	l.peers.init()
	if l.channel, err = cm.Open(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = l.release() // the first error says more
		}
	}()
	if err := l.chooseDevice(local.Addr(), group); err != nil {
		return nil, err
	}
	if err := l.createQueues(); err != nil {
		return nil, err
	}
	if group.IsValid() {
		if err := l.join(ctx, group); err != nil {
			return nil, err
		}
		local = netip.AddrPortFrom(l.self.Addr(), 0)
	}
	if err := l.listen(local); err != nil {
		return nil, err
	}
	// A link that fails lets go at once: the removal of a device waits for that.
	l.shutDown = sync.OnceValue(l.finish)
	context.AfterFunc(l.life, func() { _ = l.shutDown() })
	return l, nil
}

func (l *Link) newID(h cm.Handler) (*cm.ID, error) {
	return l.channel.NewID(cm.Config{PortSpace: cm.PortSpaceUDP, Handler: h})
}

// keep notes an object for release, if it was made.
func keep[T io.Closer](l *Link, create func() (T, error)) (T, error) {
	object, err := create()
	if err == nil {
		l.objects = append(l.objects, object)
	}
	return object, err
}

func (l *Link) createQueues() error {
	port, err := l.device.QueryPort(l.port)
	if err != nil {
		return err
	}
	l.roce, l.peers.mtu = port.LinkLayer == verbs.Ethernet, port.ActiveMTU.Bytes()
	if l.pd, err = keep(l, l.device.AllocPD); err != nil {
		return err
	}
	events, err := keep(l, l.device.CreateCompChannel)
	if err != nil {
		return err
	}
	if err := l.rx.create(l, events, l.cfg.ReadBuffer, verbs.GRHSize); err != nil {
		return err
	}
	if err := l.tx.create(l, events, l.cfg.WriteBuffer, 0); err != nil {
		return err
	}
	l.qp, err = l.pd.CreateQP(verbs.QPConfig{
		Type: verbs.UD, SendCQ: l.tx.cq, RecvCQ: l.rx.cq, SignalAll: true,
		Cap: verbs.QPCap{MaxSendWR: l.tx.slots, MaxRecvWR: l.rx.slots},
	})
	if err != nil {
		return err
	}
	if err := l.member.AttachQP(l.qp, cm.QPConfig{}); err != nil {
		return err
	}
	if l.ready, _, err = l.member.InitQPAttr(verbs.StateInit); err != nil {
		return err
	}
	l.ready.QKey = cm.UDQKey
	l.tx.init()
	if err := l.initReceiver(); err != nil {
		return err
	}
	l.waker.Go(func() { l.wakeWaiters(events) })
	return nil
}

// wakeWaiters passes completion events on. Callers could wait on the channel
// themselves, but not with deadlines and without allocating.
func (l *Link) wakeWaiters(events *verbs.CompChannel) {
	for {
		cq, err := events.Wait(context.Background())
		if err != nil {
			l.end(fmt.Errorf("%w (close the connection and open another)", err))
			return
		}
		wake := l.rx.wake
		if cq == l.tx.cq {
			wake = l.tx.wake
		}
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}

func (l *Link) join(ctx context.Context, addr netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, l.cfg.ResolveTimeout)
	defer cancel()
	group, err := l.member.Join(ctx, cm.IP(addr), cm.FullMember)
	if err != nil {
		return err
	}
	source, err := l.device.QueryGID(l.port, int(group.AH().SGIDIndex))
	if err != nil {
		return err
	}
	l.group = membership{addr: addr, gid: group.AH().DGID, source: source.GID}
	l.group.handle, err = l.newHandle(l.groupPath(group), nil)
	return err
}

func (l *Link) groupPath(g *cm.Group) verbs.AHAttr {
	path := g.AH()
	path.HopLimit = uint8(l.cfg.HopLimit)
	return path
}

// memberEvent ends a link whose group is lost, since it would wait for ever.
func (l *Link) memberEvent(e cm.Event) {
	if e.Type == cm.EventMulticastError || e.Type == cm.EventChannelError {
		l.end(fmt.Errorf("%w (close the connection and open another)", errors.Join(syscall.ENETRESET, e.Err)))
	}
}

// revive brings back a queue pair that has failed. A device fails it for faults
// that UDP shrugs off, such as a full transmit queue or a link that went down. A
// reset keeps its number and its groups, so peers notice only the lost datagrams.
// The caller holds neither queue's mu.
func (l *Link) revive() error {
	l.rx.mu.Lock()
	defer l.rx.mu.Unlock()
	l.tx.mu.Lock()
	defer l.tx.mu.Unlock()
	attr, err := l.qp.Query()
	if err != nil || attr.State == verbs.StateRTS {
		return err
	}
	if err := l.qp.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState); err != nil {
		return err
	}
	if err := errors.Join(l.rx.drain(), l.tx.drain()); err != nil {
		return err
	}
	l.abandonSends()
	if err := l.qp.Activate(l.ready); err != nil {
		return err
	}
	return l.postAll()
}

// usable returns why a call in one direction must fail at once, if it must.
func (l *Link) usable(d *deadline) error {
	if l.life.Err() != nil {
		return context.Cause(l.life)
	}
	if d.expired.Load() {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// await sleeps until c is ready, or the call must fail.
func (l *Link) await(c <-chan struct{}, d *deadline) error {
	select {
	case <-c:
		return nil
	case <-d.done():
		return os.ErrDeadlineExceeded
	case <-l.life.Done():
		return context.Cause(l.life)
	}
}

func (l *Link) age() time.Duration { return time.Since(l.born) }

// LocalAddr returns the address that peers can look up.
func (l *Link) LocalAddr() netip.AddrPort { return l.local }

// Counters returns the link's counters.
func (l *Link) Counters() *datagram.Counters { return &l.counters }

// SetReadDeadline bounds reads.
func (l *Link) SetReadDeadline(t time.Time) error {
	l.rx.deadline.set(t)
	return context.Cause(l.life)
}

// SetWriteDeadline bounds writes.
func (l *Link) SetWriteDeadline(t time.Time) error {
	l.tx.deadline.set(t)
	return context.Cause(l.life)
}

// Close waits for posted sends, and releases everything.
func (l *Link) Close() error {
	l.end(net.ErrClosed)
	return l.shutDown()
}

func (l *Link) finish() error {
	l.rx.turn.Lock()
	defer l.rx.turn.Unlock()
	l.tx.turn.Lock()
	defer l.tx.turn.Unlock()
	return errors.Join(l.finishSends(), l.release())
}

func (l *Link) release() error {
	l.end(net.ErrClosed)
	l.rx.deadline.set(time.Time{})
	l.tx.deadline.set(time.Time{})
	l.peers.mu.Lock() // whoever takes it from now on sees the end, and starts no look-up
	l.peers.clear()
	l.peers.mu.Unlock()
	l.lookups.Wait()

	errs := []error{l.channel.Close()}
	if l.qp != nil {
		errs = append(errs, l.qp.Close())
	}
	l.peers.handles.closeAll()
	for _, object := range slices.Backward(l.objects) {
		errs = append(errs, object.Close())
	}
	l.waker.Wait()
	return errors.Join(errs...)
}
