//go:build linux

package hostnet

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func listen(t *testing.T, network, address string) (port uint16, want Listener) {
	t.Helper()
	l, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	f, err := l.(*net.TCPListener).File()
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil {
		t.Fatal(err)
	}
	return uint16(l.Addr().(*net.TCPAddr).Port), Listener{Inode: uint32(st.Ino), Owner: uint32(os.Geteuid())}
}

func TestFindListenerFollowsTCP(t *testing.T) {
	for _, c := range []struct {
		network, bound, dialed string
		found                  bool
	}{
		{"tcp", "127.0.0.1:0", "127.0.0.1", true},
		{"tcp", "127.0.0.1:0", "127.0.0.2", false},
		{"tcp", ":0", "127.0.0.2", true},
		{"tcp", ":0", "::1", true},
		{"tcp6", ":0", "127.0.0.1", false},
		{"tcp4", ":0", "::1", false},
	} {
		port, want := listen(t, c.network, c.bound)
		ip := netip.MustParseAddr(c.dialed)
		got, err := FindListener(ip, netip.AddrPortFrom(ip, port), loopbackIndex)
		if (got == want) != c.found || err != nil && !errors.Is(err, ErrNoListener) {
			t.Errorf("%+v: found %+v, %v", c, got, err)
		}
	}
}

func TestRoutes(t *testing.T) {
	for _, text := range []string{"127.0.0.1", "::1"} {
		ip := netip.MustParseAddr(text)
		shortcut, _ := RouteTo(ip)
		if asked, err := askRoute(ip, 0); err != nil || asked != shortcut {
			t.Errorf("%v: the kernel says %+v, %v; we assume %+v", ip, asked, err, shortcut)
		}
	}
	if r, _ := RouteTo(netip.MustParseAddr("198.51.100.7")); r.Local {
		t.Error("a documentation address is local")
	}
}

func FuzzReplies(f *testing.F) {
	f.Add(append([]byte{100, 0, 0, 0}, make([]byte, 96)...))
	f.Add([]byte{36, 0, 0, 0, 24, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 32, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 8, 0, 7, 0, 10, 0, 0, 1})
	f.Fuzz(func(t *testing.T, b []byte) {
		body, err := parseReply(b)
		if err != nil {
			return
		}
		if r, err := parseRoute(body); err != nil && r != (Route{}) {
			t.Errorf("a route came with %v", err)
		}
		if _, err := parseListener(body); err == nil && len(body) < replySize {
			t.Errorf("a listener came from %d bytes", len(body))
		}
	})
}
