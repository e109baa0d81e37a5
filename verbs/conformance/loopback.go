//go:build linux

package conformance

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// A loop is the path from an active port to itself.
type loop struct {
	path verbs.AHAttr
	mtu  verbs.MTU
}

var errNoPort = errors.New("no port is active and has an address (bring the interface up and give it one; InfiniBand needs a subnet manager)")

// findLoop chooses the GID that the connection manager would be likeliest to use.
func (r *rig) findLoop(pd *verbs.PD) {
	gids, err := r.device.GIDs()
	r.must(err)
	local, _ := r.device.LocalGIDs() // without them, the trial below decides alone
	rank := func(e verbs.GIDEntry) int {
		if slices.Contains(local, e) {
			return kindRank(e)
		}
		return 10 + kindRank(e)
	}
	slices.SortStableFunc(gids, func(a, b verbs.GIDEntry) int { return cmp.Compare(rank(a), rank(b)) })
	for _, e := range gids {
		port, err := r.device.QueryPort(e.Port)
		r.must(err)
		if port.State != verbs.PortActive {
			continue
		}
		global := port.LinkLayer == verbs.Ethernet || port.GRHRequired
		l := loop{verbs.AHAttr{Port: e.Port, DLID: port.LID, Global: global, DGID: e.GID, SGIDIndex: uint8(e.Index), HopLimit: 1}, port.ActiveMTU}
		if slices.Contains(local, e) || usable(pd, l.path) {
			r.loop = l
			return
		}
		r.loop = cmp.Or(r.loop, l) // if none is usable, the first gives the error
	}
	r.require(r.loop != loop{}, "%w", errNoPort)
}

// usable asks the driver whether this process may use a path.
func usable(pd *verbs.PD, path verbs.AHAttr) bool {
	ah, err := pd.CreateAH(path)
	return err == nil && ah.Close() == nil
}

func kindRank(e verbs.GIDEntry) int {
	switch addr := e.GID.Addr(); {
	case e.Type != verbs.GIDTypeRoCEv2:
		return 3
	case addr.IsLinkLocalUnicast():
		return 2
	case addr.Is6():
		return 1
	}
	return 0
}

// connect makes two ends ready to send to each other. On iWARP, a must send first.
func connect(a, b *end) {
	if a.iwarp() {
		connectByManager(a, b)
		return
	}
	a.must(a.qp.Activate(a.attrFor(b)))
	b.must(b.qp.Activate(b.attrFor(a)))
}

// connectByManager is the only way to connect on iWARP.
func connectByManager(a, b *end) {
	r := a.rig
	channel, err := cm.Open()
	r.own(channel, err)
	listener := r.listen(channel)
	secret := []byte(rand.Text()) // the port is open to others for a moment
	params := cm.Params{PrivateData: secret, ResponderResources: a.readDepth(), InitiatorDepth: a.readDepth()}
	config := cm.QPConfig{Access: verbs.RemoteWrite | verbs.RemoteRead}

	client, err := channel.NewID(cm.Config{})
	r.must(err)
	r.must(client.Resolve(r.ctx, cm.IP(netip.AddrPortFrom(listener.LocalAddr().AddrPort().Addr(), 0)), listener.LocalAddr()))
	r.must(client.AttachQP(a.qp, config))
	accepted := make(chan error, 1)
	go func() {
		for {
			server, peer, err := listener.NextRequest(r.ctx)
			if err == nil && !bytes.HasPrefix(peer.PrivateData, secret) {
				_ = server.Close()
				continue
			}
			if err == nil {
				if err = server.AttachQP(b.qp, config); err == nil {
					err = server.Accept(r.ctx, params)
				}
				if err != nil {
					_ = server.Close() // tells the client
				}
			}
			accepted <- err
			return
		}
	}()
	_, err = client.Connect(r.ctx, params)
	r.must(errors.Join(err, listener.Close(), <-accepted))
}

// listen returns a listener on one of the device's own addresses.
func (r *rig) listen(channel *cm.Channel) *cm.ID {
	addrs, err := net.InterfaceAddrs()
	r.must(err)
	gids, err := r.device.GIDs()
	r.must(err)
	for _, e := range gids { // an iWARP GID is no IP address, but may name the interface
		if own, err := net.InterfaceByIndex(e.IfIndex); err == nil {
			addrs, err = own.Addrs()
			r.must(err)
		}
	}
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.String())
		if err != nil || prefix.Addr().IsLinkLocalUnicast() {
			continue
		}
		id, err := channel.NewID(cm.Config{})
		r.must(err)
		if id.Bind(cm.IP(netip.AddrPortFrom(prefix.Addr(), 0))) == nil {
			if device, err := id.Device(); err == nil && device.Device() == r.device.Device() {
				r.must(id.Listen(0))
				r.address = prefix.Addr()
				return id
			}
		}
		r.must(id.Close())
	}
	panic(failure{errNoPort})
}

// describe says where a check ran, for its error.
func (r *rig) describe() string {
	where := fmt.Sprintf("loopback on %s with provider %s", r.device.Device().Name, r.device.Provider())
	switch {
	case r.address.IsValid():
		return fmt.Sprintf("%s, address %v", where, r.address)
	case r.loop != loop{}:
		return fmt.Sprintf("%s, port %d, GID %d (%v)", where, r.path.Port, r.path.SGIDIndex, r.path.DGID.Addr())
	}
	return where
}
