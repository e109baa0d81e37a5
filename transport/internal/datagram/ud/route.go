//go:build linux

package ud

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// maxLookups bounds the look-ups under way, which outlive writes that time out.
const maxLookups = 1024

// errMustWait is route's answer to a caller that cannot wait.
var errMustWait = errors.New("the way to the destination is not known yet")

// route is all that a send needs to know of its destination.
type route struct {
	handle *handle
	qpn    uint32
	port   uint16 // 0 to send no ports
	limit  int
}

// lookup is a search for one destination, shared by all who wait for it.
type lookup struct {
	done chan struct{}
	err  error
}

// MaxPayload returns the lesser of the two ends' MTUs, as far as they are known.
func (l *Link) MaxPayload(to netip.AddrPort) (int, error) {
	r, err := l.route(to, true)
	r.handle.release()
	return r.limit, err
}

// route returns the way to a destination, with a reference to its handle.
//
// UD never reports that a queue pair has gone, so what we know expires. Halfway
// there it is renewed in the background, and a steady sender never waits.
func (l *Link) route(to netip.AddrPort, mayWait bool) (route, error) {
	if to.Addr().IsUnspecified() { // this host, as for UDP
		to = netip.AddrPortFrom(l.self.Addr(), to.Port())
	}
	key, r := to, route{port: to.Port()}
	if to.Addr().IsMulticast() {
		key = netip.AddrPortFrom(to.Addr().WithZone(""), 0)
	}
	if l.cfg.NoPorts {
		r.port = 0
	}
	t := &l.peers
	t.mu.Lock()
	defer t.mu.Unlock()
	for waited := false; ; waited = true {
		if err := l.usable(&l.tx.deadline); err != nil {
			return route{}, err
		}
		now := l.age()
		if r.limit = l.mtu(now); key.Addr() == l.group.addr.Addr() {
			r.handle, r.qpn = l.group.handle.hold(), verbs.MulticastQPN
			return r, nil
		}
		p := t.byAddr[key]
		unknown := p == nil || !p.lasting && !waited && now-p.seen > l.cfg.PeerLifetime
		if !mayWait && (unknown || p.handle == nil) {
			return route{}, errMustWait
		}
		if unknown {
			if err := l.awaitLookup(key); err != nil {
				return route{}, err
			}
			continue
		}
		if !p.lasting && !waited && now-p.seen > l.cfg.PeerLifetime/2 {
			l.startLookup(key)
		}
		t.byUse.MoveToFront(p.use)
		if r.qpn, r.limit = p.origin.qpn, min(r.limit, p.mtu); p.noPorts {
			r.port = 0
		}
		var err error
		r.handle, err = l.handleOf(p)
		return r, err
	}
}

// handleOf returns a reference to p's handle, making it if need be. That can be
// slow, so it unlocks peers.mu meanwhile.
func (l *Link) handleOf(p *peer) (*handle, error) {
	if p.handle != nil {
		return p.handle.hold(), nil
	}
	t := &l.peers
	t.mu.Unlock()
	var h *handle
	path, err := l.device.ReplyPath(&p.wc, p.grh[:], l.port)
	if err == nil {
		h, err = l.newHandle(path, nil)
	}
	t.mu.Lock()
	if err != nil {
		if l.life.Err() != nil {
			err = context.Cause(l.life)
		}
		return nil, err
	}
	if p.handle == nil && t.byAddr[p.addr] == p {
		p.handle = h.hold()
	}
	return h, nil
}

// awaitLookup unlocks peers.mu until addr has been looked up.
func (l *Link) awaitLookup(addr netip.AddrPort) error {
	search := l.startLookup(addr)
	if search == nil {
		return fmt.Errorf("%w: %d destinations are being looked up already (try again shortly)", syscall.ENOBUFS, maxLookups)
	}
	l.peers.mu.Unlock()
	defer l.peers.mu.Lock()
	if err := l.await(search.done, &l.tx.deadline); err != nil {
		return err
	}
	return search.err
}

// startLookup returns the look-up of addr, or nil if there are too many. The
// caller holds peers.mu.
func (l *Link) startLookup(addr netip.AddrPort) *lookup {
	t := &l.peers
	if search := t.lookups[addr]; search != nil || len(t.lookups) >= maxLookups {
		return search
	}
	search, started := &lookup{done: make(chan struct{})}, l.age()
	t.lookups[addr] = search
	l.lookups.Go(func() {
		p, err := l.find(addr)
		t.mu.Lock()
		defer t.mu.Unlock()
		switch old := t.byAddr[addr]; {
		case l.life.Err() != nil:
			search.err = context.Cause(l.life)
		case err == nil:
			p.seen = l.age()
			t.add(p, l.cfg.MaxPeers)
		case old == nil:
			search.err = err
		case old.seen < started: // else it has been heard meanwhile, which is as good as an answer
			search.err = err
			t.remove(old)
		}
		delete(t.lookups, addr)
		close(search.done)
	})
	return search
}

func (l *Link) find(addr netip.AddrPort) (p *peer, err error) {
	ctx, cancel := context.WithTimeout(l.life, l.cfg.ResolveTimeout)
	defer cancel()
	if addr.Addr().IsMulticast() {
		p, err = l.findGroup(ctx, addr)
	} else {
		p, err = l.findService(ctx, addr)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w: no answer within %v (check that the host is up and has an RDMA device)", syscall.EHOSTUNREACH, l.cfg.ResolveTimeout)
	}
	return p, err
}

// findGroup joins a group as a sender. Each membership has an id of its own, since
// sends in flight may still hold an earlier one of the same group.
func (l *Link) findGroup(ctx context.Context, addr netip.AddrPort) (p *peer, err error) {
	id, err := l.newID(nil)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, id.Close())
		}
	}()
	if err := id.Bind(cm.IP(netip.AddrPortFrom(l.self.Addr(), 0))); err != nil {
		return nil, err
	}
	group, err := id.Join(ctx, cm.IP(addr), cm.SendOnly)
	if err != nil {
		return nil, err
	}
	p = &peer{addr: addr, origin: origin{addr.Addr(), verbs.MulticastQPN}, mtu: largestMTU, lasting: true}
	p.handle, err = l.newHandle(l.groupPath(group), id)
	return p, err
}

// findService asks by SIDR which queue pair serves addr.
func (l *Link) findService(ctx context.Context, addr netip.AddrPort) (*peer, error) {
	var source cm.Addr
	if ip := l.local.Addr(); ip.Is4() != addr.Addr().Is4() && ip != netip.IPv6Unspecified() {
		return nil, fmt.Errorf("%w: this connection is bound to %v (listen on an address of the destination's family)", syscall.EAFNOSUPPORT, ip)
	} else if !ip.IsUnspecified() {
		source = cm.IP(netip.AddrPortFrom(ip, 0))
	}
	id, err := l.newID(nil)
	if err != nil {
		return nil, err
	}
	defer id.Close()
	if err := id.Resolve(ctx, source, cm.IP(addr)); err != nil {
		return nil, err
	}
	if !l.sameDevice(id) {
		return nil, fmt.Errorf("%w: the route does not use %s, this connection's device (listen on an address of the right one)",
			syscall.ENETUNREACH, l.device.Device().Name)
	}
	l.counters.Resolutions.Add(1)
	service, err := id.Connect(ctx, cm.Params{})
	if err != nil {
		return nil, err
	}
	p := &peer{addr: addr, origin: origin{l.node(service.AH.DGID, service.AH.DLID), service.QPN}, mtu: replyMTU(service.PrivateData)}
	if paths, err := id.Paths(); err == nil && len(paths) > 0 && !l.roce { // on RoCE it is only our own port's
		p.mtu = min(p.mtu, paths[0].MTU.Bytes())
	}
	p.handle, err = l.newHandle(service.AH, nil)
	return p, err
}
