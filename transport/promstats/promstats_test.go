package promstats

import (
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/ringlane/ringlane/transport"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// scrape returns each sample under its name and label values, such as "ringlane_stalls_total shm".
func scrape(t *testing.T) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(NewCollector())
	families, err := registry.Gather()
	must(t, err)
	samples := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			key := family.GetName()
			for _, label := range metric.GetLabel() {
				key += " " + label.GetValue()
			}
			samples[key] = metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
		}
	}
	return samples
}

func TestCountsTraffic(t *testing.T) {
	before := scrape(t)
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	dialer := transport.Dialer{Options: transport.Options{Links: []transport.Link{transport.LinkTCP}}}
	client, err := dialer.Dial("tcp", l.Addr().String())
	must(t, err)
	defer client.Close()
	_, err = io.WriteString(client, "hello")
	must(t, err)
	server, err := l.Accept()
	must(t, err)
	defer server.Close()
	_, err = io.ReadFull(server, make([]byte, 3))
	must(t, err)

	after := scrape(t)
	for key, want := range map[string]float64{
		"ringlane_connections_open tcp":         2,
		"ringlane_connections_total tcp":        2,
		"ringlane_written_bytes_total tcp":      5,
		"ringlane_read_bytes_total tcp":         3,
		"ringlane_written_bytes_total shm":      0,
		"ringlane_fallbacks_total shm disabled": 1,
	} {
		if got, ok := after[key]; !ok || got-before[key] != want {
			t.Errorf("%s went from %v to %v (present: %v), want a rise of %v", key, before[key], got, ok, want)
		}
	}
}

func TestCountsMoves(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the shm link needs Linux")
	}
	before := scrape(t)
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	go func() {
		if c, err := l.Accept(); err == nil {
			_, _ = io.Copy(c, c) // the client notices a failure
			c.Close()
		}
	}()
	c, err := transport.Dial("tcp", l.Addr().String())
	must(t, err)
	defer c.Close()
	must(t, c.SetDeadline(time.Now().Add(time.Minute)))
	client := c.(*transport.Conn)
	for b := make([]byte, 1); client.Stats().Moves == 0; {
		_, err = c.Write(b)
		must(t, err)
		_, err = c.Read(b)
		must(t, err)
	}

	reason, after := string(client.Moves()[0].Reason), scrape(t)
	for _, key := range []string{"ringlane_arrivals_total shm " + reason, "ringlane_departures_total tcp " + reason} {
		if after[key] <= before[key] {
			t.Errorf("%s did not rise: %v", key, after)
		}
	}
}

func TestNamesFollowConventions(t *testing.T) {
	if problems, err := testutil.CollectAndLint(NewCollector()); len(problems) > 0 || err != nil {
		t.Error(problems, err)
	}
}
