package side

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// acceptTimeout bounds a host's work on one request, the device's self-test included.
const acceptTimeout = 10 * time.Second

// A hello is the private data of a request, an acceptance or a refusal.
//
//	0 proof   16 rail   20 MTU   21 key of the page   33 key offered
//
// The proof covers the rail's number and both addresses, so it is of no use on another path.
type hello struct {
	proof         proof
	rail          uint32
	mtu           verbs.MTU
	page, offered Key
}

const helloSize = 21 + 2*KeySize

func (h *hello) encode() []byte {
	b := wire.AppendUint32(append([]byte(nil), h.proof[:]...), h.rail)
	return h.offered.Append(h.page.Append(append(b, byte(h.mtu))))
}

func parseHello(b []byte) (h hello, ok bool) {
	if len(b) < helloSize {
		return h, false
	}
	h = hello{proof(b), wire.Uint32(b[16:]), verbs.MTU(b[20]), ParseKey(b[21:]), ParseKey(b[21+KeySize:])}
	return h, h.mtu >= verbs.MTU256 && h.mtu <= verbs.MTU4096
}

func channelName(rail uint32, guest, host netip.Addr) []byte {
	return appendAddr(appendAddr(wire.AppendUint32(nil, rail), guest), host)
}

// prepare makes the rail's queues, and returns the parameters that describe it to the other end.
func (r *Rail) prepare(ctx context.Context, device *verbs.Context, config RailConfig, ours hello) (p cm.Params, err error) {
	if err = checkDevice(ctx, device); err == nil {
		err = r.create(device, config, ours.mtu)
	}
	if err == nil && config.Offer != nil {
		ours.offered, err = config.Offer(r.Card)
	}
	if err != nil {
		return p, err
	}
	if config.Target {
		ours.page = Key{r.page.Addr(), r.page.RKey()}
	}
	r.id.SetHandler(r.cmEvent)
	return cm.Params{PrivateData: ours.encode(), ResponderResources: cm.MaxResponderResources, InitiatorDepth: cm.MaxInitiatorDepth}, nil
}

// DialRail connects to a host on rdma. Each rail of a guest has a number of its own.
func (g *Guest) DialRail(ctx context.Context, path Path, number uint32, config RailConfig) (*Rail, error) {
	r, err := g.dialRail(ctx, path, number, config, verbs.MTU4096)
	// On RoCE the kernel takes the dialing port's MTU, so a host with a smaller one refuses, and names it.
	if refusal, ok := errors.AsType[*cm.RejectError](err); ok {
		if theirs, ok := parseHello(refusal.PrivateData); ok {
			r, err = g.dialRail(ctx, path, number, config, theirs.mtu)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connect over RDMA from %v to %v: %w", path.Local, path.Remote, err)
	}
	return r, nil
}

func (g *Guest) dialRail(ctx context.Context, path Path, number uint32, config RailConfig, maxMTU verbs.MTU) (_ *Rail, err error) {
	id, err := newID(nil)
	if err != nil {
		return nil, err
	}
	r := newRail(id, number, config)
	defer func() {
		if err != nil {
			r.Close()
		}
	}()
	if g.class != 0 {
		if err := id.SetTOS(g.class); err != nil {
			return nil, err
		}
	}
	if err := id.Resolve(ctx, cm.IP(netip.AddrPortFrom(path.Local, 0)), cm.IP(netip.AddrPortFrom(path.Remote, g.host.port))); err != nil {
		return nil, err
	}
	device, mtu, err := deviceOf(id)
	if err != nil {
		return nil, err
	}
	name := channelName(number, path.Local, path.Remote)
	params, err := r.prepare(ctx, device, config, hello{proof: g.host.secret.prove(roleGuest, name), rail: number, mtu: min(mtu, maxMTU)})
	if err != nil {
		return nil, err
	}
	peer, err := id.Connect(ctx, params)
	if err != nil {
		return nil, err
	}
	theirs, ok := parseHello(peer.PrivateData)
	if !ok || !g.host.secret.prove(roleHost, name).equal(theirs.proof[:]) {
		return nil, errImpostor
	}
	r.peerPage, r.Offered = theirs.page, theirs.offered
	return r, nil
}

func deviceOf(id *cm.ID) (*verbs.Context, verbs.MTU, error) {
	device, err := id.Device()
	if err != nil {
		return nil, 0, err
	}
	port, err := device.QueryPort(id.Port())
	return device, port.ActiveMTU, err
}

// listenRails takes a free RDMA port on every device, present or future.
func (h *Host) listenRails() (err error) {
	for _, wildcard := range []netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()} {
		var id *cm.ID
		if id, err = newID(h.cmEvent); err != nil {
			return err
		}
		if wildcard.Is6() {
			err = id.SetIPv6Only(false)
		}
		if err == nil {
			err = id.Bind(cm.IP(netip.AddrPortFrom(wildcard, 0)))
		}
		if err == nil {
			err = id.Listen(2 * MaxRails)
		}
		if err == nil {
			h.cmListener = id
			return nil
		}
		closeID(id)
	}
	return err
}

// cmEvent runs on the event channel's goroutine. It spends nothing on a request that lacks the proof.
func (h *Host) cmEvent(e cm.Event) {
	if e.Type != cm.EventConnectRequest {
		return
	}
	theirs, ok := parseHello(e.Peer.PrivateData)
	name := channelName(theirs.rail, e.ID.RemoteAddr().AddrPort().Addr(), e.ID.LocalAddr().AddrPort().Addr())
	if ok && h.secret.prove(roleGuest, name).equal(theirs.proof[:]) && h.start(e.ID, theirs, name) {
		return
	}
	_ = e.ID.Reject(nil) // the dialer may have given up
	_ = e.ID.Close()
}

// start begins to accept a request, if there is room for it.
func (h *Host) start(id *cm.ID, theirs hello, name []byte) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Failed rails may still be here when their replacements come.
	if _, taken := h.rails[theirs.rail]; taken || h.closed || len(h.rails) >= 2*MaxRails {
		return false
	}
	if _, err := eventChannel.Acquire(); err != nil { // it is open, for the listener
		return false
	}
	h.rails[theirs.rail] = nil
	h.running.Go(func() { h.accept(id, theirs, name) })
	return true
}

func (h *Host) accept(id *cm.ID, theirs hello, name []byte) {
	ctx, cancel := context.WithTimeout(context.Background(), acceptTimeout)
	defer cancel()
	r := newRail(id, theirs.rail, h.config)
	r.peerPage, r.Offered = theirs.page, theirs.offered
	r.gone = sync.OnceFunc(func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.rails, r.ID)
	})
	refuse := func(privateData []byte) {
		r.gone() // the guest may try again at once
		_ = id.Reject(privateData)
		r.Close()
	}
	device, mtu, err := deviceOf(id)
	if err != nil || !h.allowed(device.Device().Name) {
		refuse(nil)
		return
	}
	if mtu < theirs.mtu {
		refuse((&hello{mtu: mtu}).encode())
		return
	}
	params, err := r.prepare(ctx, device, h.config, hello{proof: h.secret.prove(roleHost, name), rail: r.ID, mtu: theirs.mtu})
	if err != nil {
		refuse(nil)
		return
	}
	h.mu.Lock()
	if _, ok := h.rails[r.ID]; ok { // unless the device has gone meanwhile
		h.rails[r.ID] = r
	}
	h.mu.Unlock()
	if id.StartAccept(params) != nil {
		r.Close()
		return
	}
	h.arrive()
}
