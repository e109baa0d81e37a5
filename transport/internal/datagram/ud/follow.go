//go:build linux

package ud

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/datagram"
	"github.com/ringlane/ringlane/verbs"
)

// A repair that fails is tried again after a pause that doubles within these bounds.
const (
	firstPause = 20 * time.Millisecond
	lastPause  = time.Second
)

// attachments is a link's attachments at one moment. It is never changed, only replaced.
type attachments struct {
	all  []*attachment
	lost error // why there are none, if so
}

// choose returns the attachment that knows a destination, or else the first.
func (s *attachments) choose(to netip.AddrPort) (*attachment, error) {
	if len(s.all) == 0 {
		return nil, s.lost
	}
	for _, a := range s.all[1:] {
		if a.knows(to) {
			return a, nil
		}
	}
	return s.all[0], nil
}

// run returns ps[0] and the datagrams after it that also leave by a.
func (s *attachments) run(a *attachment, ps []datagram.Packet) []datagram.Packet {
	for n := 1; len(s.all) > 1 && n < len(ps); n++ {
		if other, _ := s.choose(datagram.Unmap(ps[n].Addr)); other != a {
			return ps[:n]
		}
	}
	return ps
}

// serving returns the attachment on the port of an id, or nil.
func (s *attachments) serving(id *cm.ID) *attachment {
	for _, a := range s.all {
		if a.life.Err() == nil && a.samePort(id) {
			return a
		}
	}
	return nil
}

// spansPorts reports whether the link may use every RDMA port of the host.
func (l *Link) spansPorts() bool {
	return l.want.IsUnspecified() && !l.group.IsValid() && l.cfg.Interface == nil
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// start makes the first attachment and the listener, which settles the link's address.
func (l *Link) start(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	a, err := l.attachBest(ctx)
	if err != nil {
		return err
	}
	if l.local, err = l.listen(a); err != nil {
		return errors.Join(err, a.close())
	}
	l.add(a)
	return nil
}

// add puts an attachment to use. The caller holds mu.
func (l *Link) add(a *attachment) {
	a.local = netip.AddrPortFrom(a.local.Addr(), l.local.Port())
	a.self = netip.AddrPortFrom(a.self.Addr(), l.local.Port())
	l.attached.Store(&attachments{all: append(slices.Clone(l.attached.Load().all), a)})
	signal(l.arrivals) // a sleeping reader must arm it
}

// attachAt returns the attachment on the port that has a local address, and makes it if need be.
func (l *Link) attachAt(ip netip.Addr) (*attachment, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return nil, context.Cause(l.life)
	}
	a, err := l.bind(ip)
	if err != nil {
		return nil, err
	}
	if existing := l.attached.Load().serving(a.member); existing != nil {
		return existing, a.close()
	}
	if err := a.open(l.life); err != nil {
		return nil, err
	}
	l.add(a)
	return a, nil
}

// follow keeps the link in step with the host's devices and addresses, until it ends.
func (l *Link) follow() {
	var retry <-chan time.Time
	for pause := firstPause; ; {
		select {
		case <-l.life.Done():
			return
		case <-l.changed:
		case <-retry:
		}
		if l.repair() == nil {
			retry, pause = nil, firstPause
		} else {
			retry, pause = time.After(pause), min(2*pause, lastPause)
		}
		select { // so that a device that fails again at once does not keep a core busy
		case <-l.life.Done():
		case <-time.After(firstPause):
		}
	}
}

// repair replaces what has failed. It returns an error if something is still missing.
func (l *Link) repair() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return nil
	}
	// A failed attachment lets go at once: the removal of a software device waits for that.
	old := l.attached.Load()
	now := &attachments{lost: old.lost}
	for _, a := range old.all {
		if a.life.Err() == nil {
			now.all = append(now.all, a)
		} else {
			now.lost = context.Cause(a.life)
			_ = a.close() // its failure has been reported
		}
	}
	l.attached.Store(now)

	if len(now.all) == 0 {
		if !l.want.IsUnspecified() || l.group.IsValid() {
			l.stale.Store(true) // it is tied to the old device
		}
		a, err := l.attachBest(l.life)
		if errors.Is(err, verbs.ErrLockedMemory) { // more to the point than the old cause
			l.attached.Store(&attachments{lost: detached(err)})
		}
		if err != nil {
			return err
		}
		l.add(a)
	}
	a := l.attached.Load().all[0]
	if l.stale.Swap(false) {
		if _, err := l.listen(a); err != nil {
			l.stale.Store(true)
			return err
		}
	}
	if a.group.lost.Swap(false) {
		if err := a.join(l.life); err != nil {
			a.group.lost.Store(true)
			return err
		}
	}
	return nil
}

// detached is the error of writes while the link has lost its device or address.
func detached(cause error) error {
	return fmt.Errorf("%w until an RDMA device has the connection's address again: %w", syscall.ENETDOWN, cause)
}
