package pubsub_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/pubsub"
	"github.com/ringlane/ringlane/transport"
)

// venue is where a test's publishers and subscribers meet. It goes to other processes as JSON.
type venue struct {
	Network   string
	Address   string
	Unicast   bool    // by Bind and Connect
	Interface string  // of a datagram network
	Loss      float64 // the share of datagrams that each end drops

	PeerLifetime time.Duration
}

// A mode makes a new venue for each test.
type mode struct {
	name  string
	venue func(testing.TB) venue
}

func shmName(testing.TB) venue {
	return venue{Network: "shm", Address: fmt.Sprintf("test-%x", rand.Uint64())}
}

func shmDirectory(t testing.TB) venue { return venue{Network: "shm", Address: t.TempDir()} }

// Each venue has a group or a loopback address of its own, so that any port will do, and no
// ephemeral socket can take it first.
func udpMulticast(testing.TB) venue {
	return venue{Network: "udp", Address: fmt.Sprintf("239.255.%d.%d:%d", rand.IntN(256), 1+rand.IntN(254), lowPort()), Interface: "lo"}
}

func udpUnicast(testing.TB) venue {
	return venue{Network: "udp", Address: fmt.Sprintf("127.74.%d.%d:%d", rand.IntN(256), 1+rand.IntN(254), lowPort()), Interface: "lo", Unicast: true}
}

func lowPort() int { return 20000 + rand.IntN(10000) }

var hostModes = []mode{{"shm", shmName}, {"shm directory", shmDirectory}, {"multicast", udpMulticast}, {"unicast", udpUnicast}}

var labModes = []mode{
	{"ud multicast", func(testing.TB) venue {
		return venue{Network: "ud", Address: fmt.Sprint("239.255.74.4:", lowPort()), Interface: labtest.Interface}
	}},
	{"ud unicast", func(testing.TB) venue {
		return venue{Network: "ud", Address: fmt.Sprint(labtest.Self.IPv4(), ":", lowPort()), Interface: labtest.Interface, Unicast: true}
	}},
}

// lossy drops a share of the datagrams that it receives.
type lossy struct {
	net.PacketConn
	share  float64
	random *rand.Rand
}

func (c lossy) ReadFrom(b []byte) (int, net.Addr, error) {
	for {
		if n, from, err := c.PacketConn.ReadFrom(b); err != nil || c.random.Float64() >= c.share {
			return n, from, err
		}
	}
}

func (v venue) configure(cfg *transport.PacketConfig) (err error) {
	if cfg.PeerLifetime = v.PeerLifetime; v.Interface != "" {
		cfg.Interface, err = net.InterfaceByName(v.Interface)
	}
	return err
}

// lossyConn opens a lossy connection at the venue's address, or else at any port of loopback.
func (v venue) lossyConn(cfg transport.PacketConfig, atAddress bool) (c net.PacketConn, address *net.UDPAddr, err error) {
	if address, err = net.ResolveUDPAddr("udp", v.Address); err != nil {
		return nil, nil, err
	}
	switch {
	case !atAddress:
		c, err = cfg.ListenPacket(context.Background(), v.Network, "127.0.0.1:0")
	case v.Unicast:
		c, err = cfg.ListenPacket(context.Background(), v.Network, v.Address)
	default:
		c, err = cfg.ListenMulticast(context.Background(), v.Network, address)
	}
	return lossy{c, v.Loss, rand.New(rand.NewPCG(uint64(os.Getpid()), 1))}, address, err
}

func (v venue) dial(cfg pubsub.PublisherConfig) (*pubsub.Publisher, error) {
	cfg.Linger = cmp.Or(cfg.Linger, -1)
	switch err := v.configure(&cfg.Packet); {
	case err != nil:
		return nil, err
	case v.Loss == 0 && v.Unicast:
		return pubsub.Bind(v.Network, v.Address, &cfg)
	case v.Loss == 0:
		return pubsub.Dial(v.Network, v.Address, &cfg)
	}
	c, address, err := v.lossyConn(cfg.Packet, v.Unicast)
	if err != nil {
		return nil, err
	} else if v.Unicast {
		return pubsub.NewBoundPublisher(c, &cfg)
	}
	return pubsub.NewPublisher(c, address, &cfg)
}

func (v venue) listen(cfg pubsub.SubscriberConfig, topics ...string) (*pubsub.Subscriber, error) {
	cfg.Timeout = cmp.Or(cfg.Timeout, patience)
	switch err := v.configure(&cfg.Packet); {
	case err != nil:
		return nil, err
	case v.Loss == 0 && v.Unicast:
		return pubsub.Connect(v.Network, v.Address, &cfg, topics...)
	case v.Loss == 0:
		return pubsub.Listen(v.Network, v.Address, &cfg, topics...)
	}
	c, address, err := v.lossyConn(cfg.Packet, !v.Unicast)
	if err != nil {
		return nil, err
	}
	s, err := pubsub.NewSubscriber(c, &cfg, topics...)
	if err == nil && v.Unicast {
		err = s.AddPublisher(address)
	}
	return s, err
}

func (v venue) publisher(t testing.TB, cfg pubsub.PublisherConfig) *pubsub.Publisher {
	t.Helper()
	p, err := v.dial(cfg)
	check(t, err)
	t.Cleanup(func() { p.Close() })
	return p
}

func (v venue) subscriber(t testing.TB, cfg pubsub.SubscriberConfig, topics ...string) *pubsub.Subscriber {
	t.Helper()
	s, err := v.listen(cfg, topics...)
	check(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

// errand is what another process is to do.
type errand struct {
	venue
	Count    uint64 // of messages of mixed sizes
	Lossless bool
	Name     string
}

func (e errand) cmd(t *testing.T, role proctest.Role) proctest.Cmd {
	argument, err := json.Marshal(e)
	check(t, err)
	return role.Cmd(string(argument))
}

// start runs a role in another process, which in the lab is on the other host unless it
// must bind this host's address. It returns when the role is ready.
func (e errand) start(t *testing.T, role proctest.Role) *proctest.Proc {
	t.Helper()
	var p *proctest.Proc
	if cmd := e.cmd(t, role); labtest.In() && (role != publisherRole || !e.Unicast) {
		p = labtest.Peer.Start(t, labtest.Unprivileged(cmd))
	} else {
		p = proctest.Start(t, cmd)
	}
	p.Expect("ready")
	return p
}

func registerErrand(name string, run func(context.Context, errand) error) proctest.Role {
	return proctest.Register(name, func(args []string) error {
		var e errand
		if err := json.Unmarshal([]byte(args[0]), &e); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		return run(ctx, e)
	})
}

// subscriberRole checks every message, and prints how they fared.
var subscriberRole = registerErrand("subscriber", func(ctx context.Context, e errand) error {
	s, err := e.listen(pubsub.SubscriberConfig{Lossless: e.Lossless, Buffer: 64 << 10}, "t")
	if err != nil {
		return err
	}
	fmt.Println("ready")
	got, err := consume(ctx, s, 0, e.Count, mixed)
	fmt.Println(got.received, got.lost, uint8(got.cause), s.Stats().Repaired)
	return errors.Join(err, s.Close())
})

// publisherRole publishes to one subscriber, and stays until its input ends.
var publisherRole = registerErrand("publisher", func(ctx context.Context, e errand) error {
	p, err := e.dial(pubsub.PublisherConfig{Name: e.Name, Heartbeat: 20 * time.Millisecond, History: 1 << 20})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	if err := errors.Join(p.WaitForSubscribers(ctx, 1), publish(p, 0, e.Count, mixed)); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, p.Close())
})

// outcome reads what a subscriberRole has printed.
func outcome(t *testing.T, p *proctest.Proc) (got tally, repaired uint64) {
	t.Helper()
	_, err := fmt.Sscan(p.Line(), &got.received, &got.lost, &got.cause, &repaired)
	check(t, err)
	p.Success()
	return got, repaired
}
