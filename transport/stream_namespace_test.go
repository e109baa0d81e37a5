//go:build linux

package transport_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// namespaceVariable holds the user who started the run in a namespace.
const namespaceVariable = "RINGLANE_TEST_NAMESPACE"

// inOwnNamespace runs the test again as root of a new network namespace, and reports whether this is that run.
func inOwnNamespace(t *testing.T) bool {
	t.Helper()
	if os.Getenv(namespaceVariable) != "" {
		sh(t, "mount -t tmpfs none /run; ip link set lo up")
		return true
	}
	proctest.NeedTool(t, "nft", "nftables")
	proctest.NeedTool(t, "ip", "iproute2")
	wrapper := []string{"unshare", "--net", "--mount"}
	if os.Geteuid() != 0 {
		unshared(t, wrapper[1:]...) // skips where there are no user namespaces
		wrapper = append(wrapper, "--user", "--map-root-user")
	}
	self, err := os.Executable()
	st.Must(t, err)
	out := proctest.Run(t, proctest.Command(self, "-test.v", "-test.run", "^"+t.Name()+"$").WithEnv(fmt.Sprint(namespaceVariable, "=", os.Geteuid())).Under(wrapper...))
	if !strings.Contains(out, "--- PASS: "+t.Name()) {
		t.Fatalf("the test did not pass in its namespace:\n%s", out)
	}
	return false
}

func sh(t *testing.T, script string) {
	t.Helper()
	proctest.Run(t, proctest.Shell("PATH=$PATH:/usr/sbin:/sbin; "+script))
}

// addPod makes a namespace on the bridge of this one, with the address 10.77.0.N.
func addPod(t *testing.T, n int) (enter func(proctest.Cmd) proctest.Cmd) {
	t.Helper()
	sh(t, strings.ReplaceAll(`
		ip link show br0 >/dev/null 2>&1 || { ip link add br0 type bridge; ip addr add 10.77.0.1/24 dev br0; ip link set br0 up; sysctl -qw net.ipv4.ip_forward=1; }
		ip netns add podN; ip link add vethN type veth peer name eth0 netns podN; ip link set vethN master br0 up
		ip -n podN addr add 10.77.0.N/24 dev eth0; ip -n podN link set eth0 up; ip -n podN link set lo up; ip -n podN route add default via 10.77.0.1`,
		"N", fmt.Sprint(n)))
	return func(c proctest.Cmd) proctest.Cmd { return c.Under("nsenter", fmt.Sprint("--net=/run/netns/pod", n)) }
}

// A dial ends where TCP's does, under the same rules.
func TestStreamObeysTheFirewall(t *testing.T) {
	if !inOwnNamespace(t) {
		return
	}
	st.CheckLeaks(t)
	rejected, redirected, target, unrelated := listenOn(t, shmLink.ListenConfig(), "tcp", "127.0.0.1:8001"),
		listenOn(t, shmLink.ListenConfig(), "tcp", "127.0.0.1:8002"), shmLink.StartPeerAt(t, "127.0.0.1:8003"), listenOn(t, shmLink.ListenConfig(), "tcp", ":8004")
	backend := shmLink.Through(addPod(t, 2)).StartPeerAt(t, "10.77.0.2:8004")
	sh(t, `ip addr add 10.96.0.10/32 dev lo; nft -f - <<-END
		table ip test {
			chain filter { type filter hook input priority 0; tcp dport 8001 reject with tcp reset; }
			chain translate { type nat hook output priority -100; tcp dport 8002 redirect to 8003; ip daddr 10.96.0.10 dnat to 10.77.0.2; }
		}
	END`)
	only := &transport.Dialer{Options: transport.Options{Links: []transport.Link{transport.LinkSHM}}}
	d := shmLink.Dialer()
	d.HandshakeTimeout = 2 * time.Second
	for _, d := range []*transport.Dialer{d, only} {
		st.WantOpError(t, dialError(t, d, "tcp", rejected.Addr().String()), "dial", syscall.ECONNREFUSED)
	}
	st.WantOpError(t, dialError(t, d, "tcp", "127.255.255.255:8004"), "dial", syscall.ENETUNREACH)

	for address, link := range map[string]string{redirected.Addr().String(): st.SHM, "10.96.0.10:8004": st.TCP} {
		c, err := d.Dial("tcp", address)
		st.Must(t, err)
		askEcho(t, st.Keep(t, c))
		awaitLink(t, c, link)
		st.Must(t, c.Close())
	}
	for _, ln := range []*transport.Listener{rejected, redirected, unrelated} {
		st.WantNoAccept(t, ln)
	}
	target.Finish(t)
	backend.Finish(t)
}

// Dials share a source port among destinations as package net's do, and keep TCP's source address.
func TestStreamLeavesPortsToTCP(t *testing.T) {
	if !inOwnNamespace(t) {
		return
	}
	startModel(t)
	sh(t, "sysctl -qw net.ipv4.ip_local_port_range='40000 40019'")
	for port := range 4 {
		p := modelLink.ServeOn(t, listenOn(t, modelLink.ListenConfig(), "tcp", fmt.Sprint("127.0.0.1:", 8000+port)))
		for range 15 {
			p.Open(t, st.Echo)
		}
	}
}

// podClient dials, passes some bytes, and prints its link.
var podClient = proctest.Register("stream-pod-client", func(args []string) error {
	c, err := transport.Dial("tcp", args[0])
	if err != nil {
		return err
	}
	defer c.Close()
	link := st.LinkOf(c)
	if _, err := fmt.Fprintln(c, `{"Script":"echo"}`); err != nil {
		return err
	}
	if _, err := bufio.NewReader(c).ReadString('\n'); err != nil {
		return err
	}
	fmt.Println(link)
	return roundTrip(c, make([]byte, 50_000))
})

// Pods that share a directory get shm, through a virtual IP too.
func TestStreamPods(t *testing.T) {
	if !inOwnNamespace(t) {
		return
	}
	const dir, service = "/run/ringlane", "10.96.0.1:80"
	serverPod, sharingPod, otherPod := addPod(t, 2), addPod(t, 3), addPod(t, 4)
	sh(t, `mkdir -m 1777 `+dir+`; nft -f - <<-END
		table ip test {
			chain service { type nat hook prerouting priority -100; ip daddr 10.96.0.1 tcp dport 80 dnat to 10.77.0.2:8000; }
			chain back { type nat hook postrouting priority 100; ct status dnat masquerade; }
		}
	END`)
	l := shmLink.Through(serverPod)
	l.Options.Dir = dir
	server := l.StartPeerAt(t, "10.77.0.2:8000")
	user := unchanged
	if os.Getenv(namespaceVariable) == "0" { // only the real root can become another user
		user = proctest.Cmd.AsNobody
	}
	linkFrom := func(pod func(proctest.Cmd) proctest.Cmd, dir, address string, timeout time.Duration) string {
		t.Helper()
		client := podClient.Cmd(address).WithEnv("RINGLANE_DIR="+dir, "RINGLANE_HANDSHAKE_TIMEOUT="+timeout.String())
		return strings.TrimSpace(proctest.Run(t, pod(user(client))))
	}
	st.Equal(t, "the link of a pod that shares the directory", linkFrom(sharingPod, dir, service, st.Patience), st.SHM)
	st.Equal(t, "the link of one that does not", linkFrom(otherPod, "", service, st.Patience), st.TCP)
	st.Equal(t, "the link of one with another directory", linkFrom(otherPod, "/run", service, st.Patience), st.TCP)

	proxy := st.Keep(t, must(net.Listen("tcp", "10.77.0.1:8000")))
	relayed := st.Go(func() error {
		in, err := proxy.Accept()
		if err != nil {
			return err
		}
		defer in.Close()
		out, err := net.Dial("tcp", server.Address)
		if err != nil {
			return err
		}
		defer out.Close()
		go func() { _, _ = io.Copy(in, out) }()
		if n, err := io.Copy(out, in); err != nil || n < 50_000 {
			return errors.Join(err, fmt.Errorf("the proxy saw %d bytes", n))
		}
		return nil
	})
	st.Equal(t, "the link through a proxy", linkFrom(sharingPod, dir, proxy.Addr().String(), 200*time.Millisecond), st.TCP)
	st.Must(t, relayed.Wait(t))

	// A link in place of the server's socket is not followed.
	sockets := must(filepath.Glob(dir + "/*/*"))
	st.Equal(t, "the files in the directory", len(sockets), 1)
	planted := st.Keep(t, must(net.ListenUnix("unix", &net.UnixAddr{Name: "/run/planted"})))
	st.Must(t, errors.Join(os.Chmod("/run/planted", 0o777), os.Rename(sockets[0], "/run/real"), os.Symlink("/run/planted", sockets[0])))
	st.Equal(t, "the link with a link planted", linkFrom(sharingPod, dir, service, st.Patience), st.TCP)
	st.WantNoAccept(t, planted)

	// A socket in its place gets a request that it cannot answer, and none of the connection's bytes.
	st.Must(t, os.Rename("/run/planted", sockets[0]))
	stolen := st.Go(func() error {
		c, err := planted.Accept()
		if err != nil {
			return err
		}
		defer c.Close()
		request := make([]byte, 64)
		_, _ = io.ReadFull(c, request)
		_, _ = c.Write(append([]byte("RLa2"), request[36:]...))
		if rest, _ := io.ReadAll(c); len(rest) > 0 {
			return fmt.Errorf("the planted socket got %q", rest)
		}
		return nil
	})
	st.Equal(t, "the link with a socket planted", linkFrom(sharingPod, dir, service, st.Patience), st.TCP)
	st.Must(t, errors.Join(stolen.Wait(t), os.Rename("/run/real", sockets[0])))

	// The next server removes what a killed one has left, and its own socket when it ends.
	server.Process.Kill()
	server = l.StartPeerAt(t, server.Address)
	st.Equal(t, "the link to the next server", linkFrom(sharingPod, dir, service, st.Patience), st.SHM)
	server.Finish(t)
	st.Equal(t, "the files left", len(must(filepath.Glob(dir+"/*"))), 0)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
