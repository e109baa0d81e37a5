//go:build linux

package labtest

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// A Card is a network interface with its RDMA device. Each card has a cable to
// the same card of the other guest, and a subnet of its own.
type Card int

// The cards of each guest. The second is down, with no RDMA device, until [AddSecondCard].
const (
	First  Card = 0 // eth0, rxe0 or siw0, 10.9.0.0/24 and fd09::/64
	Second Card = 1 // eth1, rxe1 or siw1, 10.9.1.0/24 and fd09:1::/64
)

// Interface returns the name of the card's network interface.
func (c Card) Interface() string { return fmt.Sprintf("eth%d", c) }

// Device returns the name of the card's RDMA device.
func (c Card) Device() string { return fmt.Sprintf("%s%d", Driver(), c) }

// IPv4 returns the guest's IPv4 address on the card.
func (c Card) IPv4(g Guest) netip.Addr { return netip.AddrFrom4([4]byte{10, 9, byte(c), byte(g)}) }

// IPv6 returns the guest's global IPv6 address on the card.
func (c Card) IPv6(g Guest) netip.Addr { return netip.MustParseAddr(fmt.Sprintf("fd09:%d::%d", c, g)) }

// Driver returns the guests' RDMA driver, "rxe" or "siw".
func Driver() string { return strings.TrimSuffix(Device(), "0") }

// AddSecondCard brings up the second card of both guests until the test ends.
func AddSecondCard(t testing.TB) {
	t.Helper()
	changeBoth(t, func(Guest) string { return "lab-card 1" })
}

// RemoveCard deletes the card's RDMA device until [Guest.RestoreCard] or the end of the test. TCP
// over its interface goes on. A software device waits for its users to close it, and so does this call.
func (g Guest) RemoveCard(t testing.TB, c Card) {
	t.Helper()
	g.Disturb(t, "rdma link delete "+c.Device())
}

// RestoreCard gives a card that [Guest.RemoveCard] removed a new RDMA device. It leaves the interface alone.
func (g Guest) RestoreCard(t testing.TB, c Card) {
	t.Helper()
	g.Run(t, proctest.Command("rdma", "link", "add", c.Device(), "type", Driver(), "netdev", c.Interface()))
}

// BlockRDMA loses every RoCE packet on the card's cable, in both directions, until unblock is called
// or the test ends. TCP goes on, and the devices report no event. It does not affect Soft-iWARP.
func BlockRDMA(t testing.TB, c Card) (unblock func()) {
	t.Helper()
	// The receiver drops them: a packet dropped by its sender would fail the queue pair at once.
	table := "inet block" + strconv.Itoa(int(c))
	onBoth(t, func(Guest) string {
		return fmt.Sprintf(`nft 'table %s { chain in { type filter hook input priority 0; iifname "%s" udp dport 4791 drop; }; }'`,
			table, c.Interface())
	})
	unblock = func() {
		onBoth(t, func(Guest) string { return fmt.Sprintf("nft 'add table %[1]s; delete table %[1]s'", table) })
	}
	t.Cleanup(unblock)
	return unblock
}

// OverlayIPv4 returns the guest's address in the network that [AddOverlay] makes.
func (g Guest) OverlayIPv4() netip.Addr { return netip.AddrFrom4([4]byte{10, 244, 0, byte(g)}) }

// AddOverlay joins the guests by a VXLAN tunnel over the first card, until the test ends.
// Its interface, vxlan0, has no RDMA device.
func AddOverlay(t testing.TB) {
	t.Helper()
	changeBoth(t, func(g Guest) string {
		return fmt.Sprintf("ip -batch - <<END\nlink add vxlan0 type vxlan id 9 dstport 4789 local %v remote %v dev eth0\n"+
			"addr add %v/24 dev vxlan0\nlink set vxlan0 up\nEND", g.IPv4(), (Self + Peer - g).IPv4(), g.OverlayIPv4())
	})
}

// AddVirtualIP returns an address that stands for backend, as a Kubernetes Service's does, until the
// test ends. TCP connections that guest 1 makes to it go to the same port of backend, an IPv4 address
// of guest 2, through DNAT and masquerading.
func AddVirtualIP(t testing.TB, backend netip.Addr) netip.Addr {
	t.Helper()
	virtual := netip.AddrFrom4([4]byte{10, 96, backend.As4()[2], backend.As4()[3]})
	// The route gives the socket a source address that guest 2 never sees.
	Self.Disturb(t, fmt.Sprintf(`set -e
		ip addr replace 10.97.0.1/32 dev lo
		ip route replace %[1]v dev eth0 src 10.97.0.1
		nft 'table ip service {
			chain out { type nat hook output priority -100; ip daddr %[1]v ip protocol tcp dnat to %[2]v; }
			chain post { type nat hook postrouting priority 100; ct status dnat masquerade fully-random; }
		}'`, virtual, backend))
	t.Cleanup(func() { Self.Shell(t, "ip addr del 10.97.0.1/32 dev lo 2>/dev/null || true") })
	return virtual
}

// onBoth runs a script on each guest, side by side.
func onBoth(t testing.TB, script func(Guest) string) {
	t.Helper()
	self, peer := Self.Start(t, proctest.Shell(script(Self))), Peer.Start(t, proctest.Shell(script(Peer)))
	self.Success()
	peer.Success()
}

// changeBoth is [Guest.Disturb] for both guests.
func changeBoth(t testing.TB, script func(Guest) string) {
	t.Helper()
	t.Cleanup(func() { onBoth(t, func(Guest) string { return "lab-restore" }) })
	onBoth(t, script)
}
