//go:build linux

package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringlane/ringlane/bench/internal/results"
	"github.com/ringlane/ringlane/internal/units"
)

// A driver is the two ends of one test on one link.
type driver struct {
	client func(*trial) error
	server func(*service) error
}

type test struct {
	name, about string
	driver      driver
	datagrams   bool
	paced       bool          // it takes -pace
	paces       []int         // the default, if not flat out
	dials       bool          // each operation makes a connection
	blocks      bool          // it takes -conns as the blocks in flight on one connection
	single      bool          // it does not take -conns
	size        int           // the default
	conns       []int         // the default, if not 1
	drops       []float64     // the default; only a test with one takes -loss
	duration    time.Duration // the default, if not defaultDuration
}

type link struct {
	name, about string
	datagrams   bool
	rdma        bool // it needs an address on an RDMA device
	optional    bool // it runs only when named
	// A rival is no socket, so it brings its own drivers, by test.
	rival   map[string]driver
	version func() string // of a rival that is another project's program
}

const (
	defaultDuration = 200 * time.Millisecond

	autoLink      = "auto"
	otherLink     = "other"
	plainDialTest = "dial-plain"
)

var defaultTests = []string{"latency", "rate", "bulk"}

var tests = []test{
	{name: "latency", about: "round trips: Write, then Read the echo", size: 64, paced: true, driver: driver{latencyClient, streamServer(echo)}},
	{name: "rate", about: "small one-way Writes", size: 64, driver: driver{floodClient, streamServer(sink)}},
	{name: "bulk", about: "large one-way Writes", size: 64 << 10, driver: driver{floodClient, streamServer(sink)}},
	{name: "messages", about: "one-way messages in batches, with the receiver reading every byte", size: 64, driver: driver{messageClient, streamServer(messageSink)}},
	{name: "read", about: "blocks read from the server's memory by package transfer; -conns is the number in flight", size: 64 << 10, blocks: true, conns: []int{1, 32}, driver: driver{regionClient, streamServer(regionServer)}},
	{name: "write", about: "the same, written", size: 64 << 10, blocks: true, conns: []int{1, 32}, driver: driver{regionClient, streamServer(regionServer)}},
	{name: "http", about: "net/http GET requests, with a caller for each connection", size: 64, conns: []int{1, 32}, paced: true, driver: driver{httpClient, httpServer}},
	{name: "dial", about: "dial, one round trip, close", size: 64, paced: true, dials: true, driver: driver{dialClient, streamServer(echo)}},
	{name: plainDialTest, about: "the same, to a server that listens with package net", size: 64, paced: true, dials: true, driver: driver{dialClient, streamServer(echo)}},
	{name: results.CPUTest, about: "CPU time of round trips at fixed rates", size: 64, paced: true, paces: []int{100, 1000, 2000, 5000, 7000, 10000, 15000, 20000, 30000, 50000}, duration: 500 * time.Millisecond, driver: driver{latencyClient, streamServer(echo)}},
	{name: "idle", about: "CPU and memory of idle connections, each used once", size: 64, conns: []int{1000, 10000}, duration: 2 * time.Second, driver: driver{idleClient(0), streamServer(echo)}},
	{name: "rest", about: "the same, after each has moved 10 MiB", size: 8 << 10, conns: []int{32}, duration: 10 * time.Second, driver: driver{idleClient(10 << 20), streamServer(echo)}},
	{name: "burst", about: "the same, in light use after each has fetched the size", size: 1 << 20, conns: []int{300}, duration: 10 * time.Second, driver: driver{burstClient, fetchServer}},
	{name: "lag", about: "the same, for streams of the size each second that are read a second late", size: 40 << 10, conns: []int{500}, duration: 15 * time.Second, driver: driver{lagClient, fetchServer}},
	{name: "crowd", about: "round trips on one connection among idle ones", size: 64, conns: []int{1, 10000}, driver: driver{crowdClient, streamServer(echo)}},
	{name: "beside-tcp", about: "plain TCP round trips in processes that are busy on the link", size: 64, conns: []int{1, 8}, duration: time.Second, driver: driver{bystanderClient(tcpBystander), streamServer(echo)}},
	{name: "beside-timer", about: "a 1 ms sleep in such a process", size: 64, conns: []int{1, 8}, duration: time.Second, driver: driver{bystanderClient(timerBystander), streamServer(echo)}},
	{name: "dgram-latency", about: "datagram round trips", size: 64, datagrams: true, paced: true, single: true, driver: driver{datagramLatencyClient, datagramServer}},
	{name: "dgram-rate", about: "one-way datagrams that arrive, in batches where the link has them", size: 64, datagrams: true, single: true, driver: driver{datagramRateClient, datagramServer}},
	{name: "fanout", about: "multicast messages that each pubsub subscriber gets, repairs included", size: 64, datagrams: true, conns: []int{3}, drops: []float64{0, 0.01}, driver: driver{fanoutClient, fanoutServer}},
	{name: "pubsub-latency", about: "round trips through two topics; this host", size: 64, single: true, driver: pubsubDriver(ringlanePubsub)},
	{name: "pubsub-rate", about: "small messages to lossless subscribers that read every byte; this host", size: 64, conns: []int{1, 3}, driver: pubsubDriver(ringlanePubsub)},
	{name: "pubsub-large", about: "the same, with large messages built in place", size: 1 << 20, conns: []int{3}, driver: pubsubDriver(ringlanePubsub)},
	{name: "pubsub-cpu", about: "the same, counting only the publisher's CPU time", size: 64, conns: []int{1, 16}, paced: true, paces: []int{0, 100_000}, driver: pubsubDriver(ringlanePubsub)},
	{name: "pubsub-idle", about: "CPU time of an idle publisher and its subscribers; this host", size: 64, conns: []int{100}, duration: 10 * time.Second, driver: pubsubDriver(ringlanePubsub)},
}

var links = []link{
	{name: "shm", about: "Ringlane over shared memory"},
	{name: "rdma", about: "Ringlane over RDMA", rdma: true},
	{name: "tcp", about: "Ringlane's fallback to TCP"},
	{name: autoLink, about: "Ringlane's \"tcp\" network with the default options, which chooses its own link", optional: true},
	{name: otherLink, about: "the shm link of the build that -other names", optional: true, rival: otherDrivers},
	{name: "ucx", about: "UCX over shared memory, by ucx_perftest", optional: true, rival: ucxDrivers, version: ucxVersion},
	{name: "machine", about: "the limit: a bare cache-line ping-pong, and a copy between cores", optional: true, rival: machineDrivers},
	{name: "perftest", about: "raw RDMA writes, by ib_write_lat and ib_write_bw", optional: true, rdma: true, rival: perftestDrivers, version: debianVersion("perftest")},
	{name: "rsockets", about: "librdmacm's stream sockets, by rstream", optional: true, rdma: true, rival: rsocketsDrivers, version: debianVersion("librdmacm1")},
	{name: "bare-tcp", about: "the limit for read and write on tcp: a one-way stream of package net", optional: true, rival: map[string]driver{"read": bareTCP, "write": bareTCP}},
	{name: "iceoryx", about: "iceoryx with polling subscribers, for the pubsub tests", optional: true, rival: pubsubRival(iceoryxPubsub), version: debianVersion("iceoryx")},
	{name: "nats", about: "nats-server and its C client, for the pubsub tests", optional: true, rival: pubsubRival(natsPubsub), version: debianVersion("nats-server")},
	{name: "net-unix", about: "package net over a Unix socket"},
	{name: "net-tcp", about: "package net over TCP"},
	{name: "ud", about: "Ringlane datagrams over RDMA", datagrams: true, rdma: true},
	{name: "udp", about: "Ringlane datagrams over the kernel's UDP", datagrams: true},
	{name: "net-udp", about: "package net over UDP, one datagram per call", datagrams: true},
}

// oneHost reports whether the link is a rival that needs both ends on one host.
func (l link) oneHost() bool { return l.rival != nil && !l.rdma }

func testNames() (names []string) {
	for _, t := range tests {
		names = append(names, t.name)
	}
	return names
}

func linkNames() (names []string) {
	for _, l := range links {
		names = append(names, l.name)
	}
	return names
}

// Limits that both ends hold a trial to.
const (
	maxSize        = 256 << 20
	maxConns       = 50000
	maxSubscribers = 64
	maxBuffers     = 2 << 30 // size times connections
	maxCount       = 10_000_000
	maxPace        = 100_000_000
)

// spec describes one trial to both ends.
type spec struct {
	results.Case
	Link  string
	Count int    `json:",omitzero"` // operations, for a tool that cannot run for a time
	Host  string `json:",omitzero"` // where to listen, for a client on the server's own host
}

func (s spec) test() test { return tests[slices.Index(testNames(), s.Test)] }
func (s spec) link() link { return links[slices.Index(linkNames(), s.Link)] }

// driver returns the trial's driver, if the test runs on the link.
func (s spec) driver() (driver, bool) {
	if !slices.Contains(testNames(), s.Test) || !slices.Contains(linkNames(), s.Link) {
		return driver{}, false
	}
	if _, ok := pubsubWorks[s.Test]; ok {
		return s.pubsubDriver()
	}
	if rival := s.link().rival; rival != nil {
		d, ok := rival[s.Test]
		// Tools run one connection flat out. A crowd has only one that is busy.
		return d, ok && (s.Link == otherLink || (s.Conns == 1 || s.Test == "crowd" || s.test().blocks) && s.Pace == 0)
	}
	if s.Test == plainDialTest {
		return s.test().driver, slices.Contains([]string{autoLink, "tcp", "net-tcp"}, s.Link)
	}
	return s.test().driver, s.test().datagrams == s.link().datagrams
}

func (s spec) check() error {
	_, ok := s.driver()
	switch {
	case !ok:
		return fmt.Errorf("no test %q on link %q; are both ends the same release?", s.Test, s.Link)
	case s.Size < 1 || s.Size > maxSize:
		return fmt.Errorf("-size must be from 1 B to %s", units.Size(maxSize))
	case (s.test().datagrams || s.Test == "messages") && s.Size < headerSize:
		return fmt.Errorf("-size must be at least %d for %s", headerSize, s.Test)
	case s.Conns < 1 || s.Conns > maxConns:
		return fmt.Errorf("-conns must be from 1 to %d", maxConns)
	case s.Test == "fanout" && s.Conns > maxSubscribers:
		return fmt.Errorf("-conns must not exceed %d for fanout", maxSubscribers)
	case s.Size*s.Conns > maxBuffers:
		return fmt.Errorf("-size times -conns must not exceed %s", units.Size(maxBuffers))
	case s.Count < 0 || s.Count > maxCount:
		return fmt.Errorf("a tool makes at most %d operations", maxCount)
	case s.Pace < 0 || s.Pace > maxPace:
		return fmt.Errorf("-pace must not exceed %d", maxPace)
	case !(s.Drop >= 0 && s.Drop <= 0.5):
		return errors.New("-loss must not exceed 50%")
	}
	return nil
}
