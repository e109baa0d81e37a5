//go:build linux

package hostnet

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

const loopbackIndex = 1

// A Route is the kernel's way to an address.
type Route struct {
	Local     bool       // the address is one of this host's
	OnLink    bool       // no gateway is in between
	Source    netip.Addr // what an unbound socket would send from
	Interface int        // for a local address, the interface that has it
}

// RouteTo looks up the route to ip, which is not IPv4-mapped.
func RouteTo(ip netip.Addr) (Route, error) {
	if ip.IsLoopback() {
		r := Route{Local: true, OnLink: true, Source: ip, Interface: loopbackIndex}
		if ip.Is4() {
			r.Source = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		return r, nil
	}
	r, err := askRoute(ip, 0)
	if err == nil && r.Local {
		// The plain answer says "lo"; the table's entry names the real interface.
		var entry Route
		entry, err = askRoute(ip, unix.RTM_F_FIB_MATCH)
		r.Interface = entry.Interface
	}
	if err != nil {
		return Route{}, fmt.Errorf("look up the route to %v: %w", ip, err)
	}
	return r, nil
}

func askRoute(ip netip.Addr, flags uint32) (Route, error) {
	body := make([]byte, unix.SizeofRtMsg, 64)
	body[0], body[1] = family(ip), byte(ip.BitLen())
	native.PutUint32(body[8:], flags)
	body = native.AppendUint16(body, uint16(unix.SizeofRtAttr+ip.BitLen()/8))
	body = native.AppendUint16(body, unix.RTA_DST)
	body = append(body, ip.AsSlice()...)

	var buf [1024]byte
	reply, err := ask(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, body, buf[:])
	if err != nil {
		return Route{}, err
	}
	return parseRoute(reply)
}

func parseRoute(b []byte) (Route, error) {
	if len(b) < unix.SizeofRtMsg {
		return Route{}, errMalformed
	}
	r := Route{Local: b[7] == unix.RTN_LOCAL, OnLink: true}
	for b = b[unix.SizeofRtMsg:]; len(b) >= unix.SizeofRtAttr; {
		length := int(native.Uint16(b))
		if length < unix.SizeofRtAttr || length > len(b) {
			return Route{}, errMalformed
		}
		switch value := b[unix.SizeofRtAttr:length]; native.Uint16(b[2:]) {
		case unix.RTA_GATEWAY, unix.RTA_VIA:
			r.OnLink = false
		case unix.RTA_PREFSRC:
			r.Source, _ = netip.AddrFromSlice(value)
		case unix.RTA_OIF:
			if len(value) == 4 {
				r.Interface = int(native.Uint32(value))
			}
		}
		b = b[min((length+3)&^3, len(b)):]
	}
	return r, nil
}
