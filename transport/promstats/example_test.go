package promstats_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ringlane/ringlane/transport/promstats"
)

func ExampleNewCollector() {
	registry := prometheus.NewRegistry()
	registry.MustRegister(promstats.NewCollector())

	families, err := registry.Gather()
	if err != nil {
		log.Fatal(err)
	}
	for _, family := range families {
		if family.GetName() == "ringlane_connections_open" {
			for _, metric := range family.GetMetric() {
				fmt.Println(family.GetName(), metric.GetLabel()[0].GetValue())
			}
		}
	}
	// Output:
	// ringlane_connections_open rdma
	// ringlane_connections_open shm
	// ringlane_connections_open tcp
}
