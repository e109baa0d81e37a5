//go:build linux

package ud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/cm/sa"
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

var errOtherPort = fmt.Errorf("%w: the route leaves by another RDMA port", syscall.ENETUNREACH)

// otherPortError is errOtherPort with the local address that the route starts from.
type otherPortError struct{ source netip.Addr }

func (e *otherPortError) Unwrap() error { return errOtherPort }
func (e *otherPortError) Error() string {
	return fmt.Sprintf("%v (listen on %v, or on a wildcard address with no Interface)", errOtherPort, e.source)
}

// route returns the way to a destination, with a reference to its handle.
//
// UD never reports that a queue pair has gone, so what we know expires. Halfway
// there it is renewed in the background, and a steady sender never waits.
func (a *attachment) route(to netip.AddrPort, mayWait bool) (route, error) {
	if to.Addr().IsUnspecified() { // this host, as for UDP
		to = netip.AddrPortFrom(a.self.Addr(), to.Port())
	}
	key, r := to, route{port: to.Port()}
	if to.Addr().IsMulticast() {
		key = netip.AddrPortFrom(to.Addr().WithZone(""), 0)
	}
	if a.cfg.NoPorts {
		r.port = 0
	}
	t := &a.peers
	t.mu.Lock()
	defer t.mu.Unlock()
	for waited := false; ; waited = true {
		if err := a.usable(); err != nil {
			return route{}, err
		}
		now := a.link.age()
		if r.limit = a.mtu(now); key.Addr() == a.group.addr.Addr() {
			r.handle, r.qpn = a.group.handle.hold(), verbs.MulticastQPN
			return r, nil
		}
		p := t.byAddr[key]
		unknown := p == nil || p.lost.Load() || !p.lasting && !waited && now-p.seen > a.cfg.PeerLifetime
		if !mayWait && (unknown || p.handle == nil) {
			return route{}, errMustWait
		}
		if unknown {
			if err := a.awaitLookup(key); err != nil {
				return route{}, err
			}
			continue
		}
		if !p.lasting && !waited && now-p.seen > a.cfg.PeerLifetime/2 {
			a.startLookup(key)
		}
		t.byUse.MoveToFront(p.use)
		var err error
		r.handle, err = a.handleOf(p)
		if r.qpn, r.limit = p.origin.qpn, min(r.limit, p.mtu); p.noPorts {
			r.port = 0
		}
		return r, err
	}
}

// handleOf returns a reference to p's handle, making it if need be. That can be
// slow, so it unlocks peers.mu meanwhile.
func (a *attachment) handleOf(p *peer) (*handle, error) {
	if p.handle != nil {
		return p.handle.hold(), nil
	}
	t := &a.peers
	t.mu.Unlock()
	var h *handle
	path, err := a.device.ReplyPath(&p.wc, p.grh[:], a.port)
	if err == nil {
		h, err = a.newHandle(path, nil)
	}
	mtu := largestMTU
	if err == nil && a.roce && a.local.Addr().IsUnspecified() { // the answer may leave by another VLAN of the port
		source, _ := a.device.QueryGID(a.port, int(path.SGIDIndex))
		mtu = interfaceMTU(source)
	}
	t.mu.Lock()
	p.mtu = min(p.mtu, mtu)
	if err != nil {
		if a.life.Err() != nil {
			err = context.Cause(a.life)
		}
		return nil, err
	}
	if p.handle == nil && t.byAddr[p.addr] == p {
		p.handle = h.hold()
	}
	return h, nil
}

// awaitLookup unlocks peers.mu until addr has been looked up.
func (a *attachment) awaitLookup(addr netip.AddrPort) error {
	search := a.startLookup(addr)
	if search == nil {
		return fmt.Errorf("%w: %d destinations are being looked up already (try again shortly)", syscall.ENOBUFS, maxLookups)
	}
	a.peers.mu.Unlock()
	defer a.peers.mu.Lock()
	if err := a.await(search.done); err != nil {
		return err
	}
	return search.err
}

// startLookup returns the look-up of addr, or nil if there are too many. The
// caller holds peers.mu.
func (a *attachment) startLookup(addr netip.AddrPort) *lookup {
	t := &a.peers
	if search := t.lookups[addr]; search != nil || len(t.lookups) >= maxLookups {
		return search
	}
	search, started := &lookup{done: make(chan struct{})}, a.link.age()
	t.lookups[addr] = search
	var path *sa.PathRecord
	if old := t.byAddr[addr]; old != nil {
		path = old.path
	}
	a.lookups.Go(func() {
		p, err := a.find(addr, path)
		t.mu.Lock()
		defer t.mu.Unlock()
		switch old := t.byAddr[addr]; {
		case a.life.Err() != nil:
			search.err = context.Cause(a.life)
		case err == nil:
			p.seen = a.link.age()
			t.add(p, a.cfg.MaxPeers)
		case old == nil:
			search.err = err
		case old.seen < started || old.lost.Load(): // else it has been heard meanwhile, which is as good as an answer
			search.err = err
			t.remove(old)
		}
		delete(t.lookups, addr)
		close(search.done)
	})
	return search
}

func (a *attachment) find(addr netip.AddrPort, path *sa.PathRecord) (p *peer, err error) {
	ctx, cancel := context.WithTimeout(a.life, a.cfg.ResolveTimeout)
	defer cancel()
	if addr.Addr().IsMulticast() {
		p, err = a.findGroup(ctx, addr)
	} else {
		p, err = a.findService(ctx, addr, path)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w: no answer within %v (check that the host is up and has an RDMA device)", syscall.EHOSTUNREACH, a.cfg.ResolveTimeout)
	}
	return p, err
}

// findGroup joins a group as a sender. Each membership has an id of its own, since
// sends in flight may still hold an earlier one of the same group.
func (a *attachment) findGroup(ctx context.Context, addr netip.AddrPort) (_ *peer, err error) {
	p := &peer{addr: addr, origin: origin{addr.Addr(), verbs.MulticastQPN}, mtu: largestMTU, lasting: true}
	id, err := a.link.newID(func(e cm.Event) {
		if e.Err != nil {
			p.lost.Store(true)
		}
	})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, id.Close())
		}
	}()
	if err := id.Bind(cm.IP(netip.AddrPortFrom(a.self.Addr(), 0))); err != nil {
		return nil, err
	}
	group, err := id.Join(ctx, cm.IP(addr), cm.SendOnly)
	if err != nil {
		return nil, err
	}
	p.handle, err = a.newHandle(a.groupPath(group), id)
	return p, err
}

// firstRepeat is how long a SIDR request first waits for its answer. The kernel would
// repeat it only after four seconds, by when writes are waiting for it.
const firstRepeat = 500 * time.Millisecond

var errRepeat = errors.New("no answer yet")

// findService asks by SIDR which queue pair serves addr, ever more patiently. The
// first two requests take a known path, if there is one, so that a peer stays
// reachable while the subnet manager is not.
func (a *attachment) findService(ctx context.Context, addr netip.AddrPort, path *sa.PathRecord) (*peer, error) {
	for attempt := 0; ; attempt++ {
		if attempt == 2 {
			path = nil
		}
		if p, err := a.ask(ctx, addr, path, attempt); !errors.Is(err, errRepeat) {
			return p, err
		}
	}
}

func (a *attachment) ask(ctx context.Context, addr netip.AddrPort, path *sa.PathRecord, attempt int) (*peer, error) {
	var source cm.Addr
	if ip := a.local.Addr(); ip.Is4() != addr.Addr().Is4() && ip != netip.IPv6Unspecified() {
		return nil, fmt.Errorf("%w: this connection is bound to %v (listen on an address of the destination's family)", syscall.EAFNOSUPPORT, ip)
	} else if !ip.IsUnspecified() {
		source = cm.IP(netip.AddrPortFrom(ip, 0))
	}
	id, err := a.link.newID(nil)
	if err != nil {
		return nil, err
	}
	defer id.Close()
	if err := id.ResolveAddr(ctx, source, cm.IP(addr)); err != nil {
		return nil, err
	}
	if !a.samePort(id) {
		return nil, &otherPortError{id.LocalAddr().AddrPort().Addr().Unmap()}
	}
	if path != nil {
		err = id.SetPath(ctx, *path)
	} else {
		err = id.ResolveRoute(ctx)
	}
	if err != nil {
		return nil, err
	}
	if attempt == 0 {
		a.link.counters.Resolutions.Add(1)
	}
	once, cancel := context.WithTimeout(ctx, firstRepeat<<min(attempt, 4))
	defer cancel()
	service, err := id.Connect(once, cm.Params{})
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return nil, errRepeat
	} else if err != nil {
		return nil, err
	}
	p := &peer{addr: addr, origin: origin{a.node(service.AH.DGID, service.AH.DLID), service.QPN}, mtu: replyMTU(service.PrivateData)}
	// On RoCE the path's MTU is that of our own interface.
	if paths, err := id.Paths(); err == nil && len(paths) > 0 {
		if p.mtu = min(p.mtu, cmp.Or(paths[0].MTU.Bytes(), largestMTU)); !a.roce {
			p.path = &paths[0]
			p.path.Preference = 0 // Paths puts its flags there
		}
	}
	p.handle, err = a.newHandle(service.AH, nil)
	return p, err
}
