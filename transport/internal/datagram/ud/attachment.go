//go:build linux

package ud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// largestMTU sizes every buffer, whatever the port's MTU is now: on Linux 6.1 a
// datagram longer than its receive buffer fails the queue pair.
const largestMTU = 4096

// An attachment is a link's queue pair on one port of one device, with the peers
// that it has met there.
//
// Locks are taken in this order: Link.reading, Link.mu, tx.turn, rx.mu, tx.mu, peers.mu.
type attachment struct {
	link *Link
	cfg  *Config

	member  *cm.ID // ties it to its device and joins groups, which a listener cannot
	device  *verbs.Context
	port    uint8
	roce    bool
	gid     verbs.GIDEntry // of self, on RoCE
	pd      *verbs.PD
	qp      *verbs.QP
	ready   verbs.QPAttr // what brings the queue pair back from a reset
	objects []io.Closer  // in the order they were made

	local netip.AddrPort // where it receives; the address may be a wildcard
	self  netip.AddrPort // the same with the member's address
	zone  string         // of link-local peers
	group membership

	rx    receiver
	tx    sender
	peers peers

	life     context.Context // ends, with the cause, when it fails or the link ends
	end      context.CancelCauseFunc
	lookups  sync.WaitGroup
	watchers sync.WaitGroup
}

// membership is the group that an attachment receives, if any.
type membership struct {
	addr        netip.AddrPort
	gid, source verbs.GID   // the group's, and the one that we send to it from
	joined      *cm.Group   // guarded by Link.mu
	handle      *handle     // guarded by peers.mu
	lost        atomic.Bool // it must be joined again
}

// open makes the queue pair of a bound attachment, and joins the link's group. If
// that fails, it closes the attachment.
func (a *attachment) open(ctx context.Context) error {
	err := a.createQueues()
	if err == nil && a.link.group.IsValid() {
		a.group.addr, a.local = a.link.group, a.self
		err = a.join(ctx)
	}
	if err != nil {
		_ = a.close() // the first error says more
	}
	return err
}

// failOn ends the attachment unless err is nil. The link then replaces it.
func (a *attachment) failOn(err error) {
	if err != nil && a.life.Err() == nil {
		a.end(detached(err))
		signal(a.link.changed)
	}
}

// keep notes an object for release, if it was made.
func keep[T io.Closer](a *attachment, create func() (T, error)) (T, error) {
	object, err := create()
	if err == nil {
		a.objects = append(a.objects, object)
	}
	return object, err
}

func (a *attachment) createQueues() error {
	port, err := a.device.QueryPort(a.port)
	if err != nil {
		return err
	}
	changes := a.device.Subscribe() // before the address is looked up, so that no change is missed
	a.objects = append(a.objects, changes)
	if a.roce = port.LinkLayer == verbs.Ethernet; a.roce {
		if a.gid, err = a.gidOf(a.self.Addr()); err != nil {
			return err
		}
		if ifi, err := net.InterfaceByIndex(a.gid.IfIndex); err == nil && a.zone == "" {
			a.zone = ifi.Name
		}
	}
	a.peers.mtu, a.peers.mtuAt = min(port.ActiveMTU.Bytes(), interfaceMTU(a.gid)), a.link.age()
	if a.pd, err = keep(a, a.device.AllocPD); err != nil {
		return err
	}
	events, err := keep(a, a.device.CreateCompChannel)
	if err != nil {
		return err
	}
	if err := a.rx.create(a, events, a.cfg.ReadBuffer, verbs.GRHSize); err != nil {
		return err
	}
	if err := a.tx.create(a, events, a.cfg.WriteBuffer, 0); err != nil {
		return err
	}
	a.qp, err = a.pd.CreateQP(verbs.QPConfig{
		Type: verbs.UD, SendCQ: a.tx.cq, RecvCQ: a.rx.cq, SignalAll: true,
		Cap: verbs.QPCap{MaxSendWR: a.tx.slots, MaxRecvWR: a.rx.slots},
	})
	if err != nil {
		return err
	}
	if err := a.member.AttachQP(a.qp, cm.QPConfig{}); err != nil {
		return err
	}
	if a.ready, _, err = a.member.InitQPAttr(verbs.StateInit); err != nil {
		return err
	}
	a.ready.QKey = cm.UDQKey
	a.tx.init()
	if err := a.postAll(); err != nil {
		return err
	}
	a.watchers.Go(func() { a.wakeWaiters(events) })
	ip := a.self.Addr()
	a.watchers.Go(func() { a.watchPort(changes, ip) })
	return nil
}

// wakeWaiters passes completion events on. Callers could wait on the channel
// themselves, but not with deadlines and without allocating.
func (a *attachment) wakeWaiters(events *verbs.CompChannel) {
	for {
		cq, err := events.Wait(context.Background())
		if err != nil {
			a.failOn(err)
			return
		}
		if cq == a.tx.cq {
			signal(a.tx.wake)
		} else {
			signal(a.link.arrivals)
		}
	}
}

// watchPort ends the attachment when its address leaves the port, or its place in
// the GID table. A new LID makes every path useless too.
func (a *attachment) watchPort(changes *verbs.Subscription, ip netip.Addr) {
	for a.life.Err() == nil {
		switch e, err := changes.Next(a.life); {
		case errors.Is(err, verbs.ErrClosed):
			return
		case e.Kind == verbs.EventLIDChange && e.Port == a.port:
			a.failOn(errors.New("the subnet manager has given the port another LID"))
		case a.roce && (e.Kind == verbs.EventGIDChange || errors.Is(err, verbs.ErrEventsLost)):
			if gid, err := a.gidOf(ip); gid != a.gid {
				a.failOn(cmp.Or(err, fmt.Errorf("%v has been configured anew", ip)))
			}
		}
	}
}

// join joins the link's group, or joins it again. The queue pair and its waiting datagrams stay.
func (a *attachment) join(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, a.cfg.ResolveTimeout)
	defer cancel()
	m := &a.group
	if m.joined != nil {
		if err := m.joined.Leave(); err != nil {
			return err
		}
	}
	group, err := a.member.Join(ctx, cm.IP(m.addr), cm.FullMember)
	if err != nil {
		return err
	}
	first := m.joined == nil
	if m.joined = group; first {
		source, err := a.device.QueryGID(a.port, int(group.AH().SGIDIndex))
		if err != nil {
			return err
		}
		m.gid, m.source = group.AH().DGID, source.GID
	}
	h, err := a.newHandle(a.groupPath(group), nil)
	if err != nil {
		return err
	}
	a.peers.mu.Lock()
	defer a.peers.mu.Unlock()
	m.handle.release()
	m.handle = h
	return nil
}

func (a *attachment) groupPath(g *cm.Group) verbs.AHAttr {
	path := g.AH()
	path.HopLimit = uint8(a.cfg.HopLimit)
	return path
}

func (a *attachment) memberEvent(e cm.Event) {
	switch e.Type {
	case cm.EventMulticastError: // as when the subnet manager restarts
		a.group.lost.Store(true)
		signal(a.link.changed)
	case cm.EventAddrChange:
		a.failOn(errors.New("the bond has failed over"))
	case cm.EventDeviceRemoval:
		a.failOn(e.Err)
	}
}

// revive brings back a queue pair that has failed. A device fails it for faults
// that UDP shrugs off, such as a full transmit queue or a link that went down. A
// reset keeps its number and its groups, so peers notice only the lost datagrams.
// The caller holds neither queue's mu.
func (a *attachment) revive() error {
	a.rx.mu.Lock()
	defer a.rx.mu.Unlock()
	a.tx.mu.Lock()
	defer a.tx.mu.Unlock()
	attr, err := a.qp.Query()
	if err != nil || attr.State == verbs.StateRTS {
		return err
	}
	if err := a.qp.Modify(verbs.QPAttr{State: verbs.StateReset}, verbs.AttrState); err != nil {
		return err
	}
	if err := errors.Join(a.rx.drain(), a.tx.drain()); err != nil {
		return err
	}
	a.abandonSends()
	if err := a.qp.Activate(a.ready); err != nil {
		return err
	}
	return a.postAll()
}

// usable returns why a write must fail at once, if it must.
func (a *attachment) usable() error { return a.link.writeDeadline.check(a.life) }

// await sleeps until c is ready, or the write must fail.
func (a *attachment) await(c <-chan struct{}) error { return a.link.writeDeadline.await(a.life, c) }

// close releases everything. If the link is being closed, posted sends leave first.
func (a *attachment) close() error {
	a.end(net.ErrClosed)
	a.tx.turn.Lock()
	defer a.tx.turn.Unlock()
	var errs []error
	if a.qp != nil && a.link.life.Err() != nil {
		errs = append(errs, a.finishSends())
	}
	a.peers.mu.Lock() // whoever takes it from now on sees the end, and starts no look-up
	a.peers.clear()
	a.peers.mu.Unlock()
	a.lookups.Wait()

	errs = append(errs, a.member.Close())
	if a.qp != nil {
		errs = append(errs, a.qp.Close())
	}
	a.peers.handles.closeAll()
	for _, object := range slices.Backward(a.objects) {
		errs = append(errs, object.Close())
	}
	a.watchers.Wait()
	return errors.Join(errs...)
}
